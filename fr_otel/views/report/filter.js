// Hides the rows of a table that are not about the ranks, or lack the words, typed above it.
(() => {
  "use strict";
  const RANKS = /\branks?\s*[=:#]?\s*(\d+(?:\s*[-–:,]\s*\d+)*)[-–,]?/g;

  // "0-7,16-64:8" as a list of [first, last, stride].
  const ranges = (text) => text.replace(/\s/g, "").split(",").filter(Boolean).map((part) => {
    const [first, last = first, stride = 1] = part.split(/[-–:]/).map(Number);
    return [Math.min(first, last), Math.max(first, last), stride || 1];
  });
  const holds = (list, rank) => list.some(([first, last, stride]) => rank >= first && rank <= last && (rank - first) % stride === 0);
  const meet = (own, wanted) => own.some(([first, last, stride]) => {
    for (let rank = first; rank <= last; rank += stride) if (holds(wanted, rank)) return true;
  });

  // A number matches only whole, so that "node-1" does not find node-12.
  function finder(text) {
    const plain = text.replace(/[^\w]/g, "\\$&");
    const pattern = new RegExp((/^\d/.test(text) ? "(?<!\\d)" : "") + plain + (/\d$/.test(text) ? "(?!\\d)" : ""));
    const numbers = /^\d+([-–:,]\d+)*,?$/.test(text) ? ranges(text) : [];
    return (row) => pattern.test(row.text) || meet(row.ranks, numbers);
  }
  const tidy = (text) => text.normalize("NFKC").toLowerCase().replace(/\s+/g, " ").trim();

  for (const input of document.querySelectorAll("input.filter")) {
    const count = input.nextElementSibling, box = input.parentNode.nextElementSibling;
    const rows = Array.from(box.querySelectorAll("tbody tr"), (element) => ({
      element,
      ranks: ranges(element.dataset.ranks ?? ""),
      text: tidy(Array.from(element.cells, (cell) => cell.textContent).join(" ")),
    }));
    const byRank = "ranks" in rows[0].element.dataset;

    function filter() {
      const typed = tidy(input.value).replace(/^\d+(\s*[-–:,]\s*\d+)+$/, (list) => list.replace(/ /g, ""));
      const wanted = Array.from(typed.matchAll(RANKS), (match) => ranges(match[1])).flat();
      const words = typed.replace(RANKS, " ").split(" ").filter((word) => !/^(ranks?|,)?$/.test(word)).map(finder);
      const fits = (row) => (!byRank || !wanted.length || meet(row.ranks, wanted)) && words.every((finds) => finds(row));
      // Words that were copied from a row find it, also where they name a rank that it is not about.
      const quotes = words.length ? finder(typed) : () => false;
      for (const row of rows) row.element.hidden = !(fits(row) || quotes(row));
      const hidden = rows.filter((row) => row.element.hidden).length, number = (n) => n.toLocaleString("en");
      count.textContent = [
        hidden ? `${number(rows.length - hidden)} of ${number(rows.length)} rows; the filter hides ${number(hidden)}` : `${number(rows.length)} rows`,
        wanted.length && !byRank ? "they are not kept by rank" : "",
        box.scrollHeight > box.clientHeight + 1 ? "scroll the table for more" : "",
      ].filter(Boolean).join("; ");
    }
    input.addEventListener("input", filter);
    // After Back, the browser puts the text in again without an input event, and only once the page is shown.
    addEventListener("pageshow", () => setTimeout(filter));
    filter();
  }
})();
