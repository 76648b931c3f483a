// Names the rank of a cell that is clicked or tapped, and scrolls the named ranks into view in long grids.
(() => {
  "use strict";
  const output = document.getElementById("cell");
  document.querySelector(".grid").addEventListener("click", (event) => (output.textContent = event.target.title));
  for (const grid of document.querySelectorAll(".grid, .heat")) {
    const first = grid.querySelector(".culprit, .suspect, .costly, .awaited");
    if (first) grid.scrollTop = first.offsetTop - grid.clientHeight / 2;
  }
})();
