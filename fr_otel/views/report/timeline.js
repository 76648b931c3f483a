// Draws ranks against time on a canvas, only the part in view. Times are µs since the first op.
(() => {
  "use strict";
  const byId = (id) => document.getElementById(id);
  if (!byId("timeline-data")) return;
  const data = JSON.parse(byId("timeline-data").textContent);
  const scroller = byId("rows"), canvas = scroller.firstChild, tip = byId("tip");
  const pen = canvas.getContext("2d");
  const AXIS = 24, TALLEST = 520, OPS_IN_VIEW = 24;
  // No red or orange: those are for trouble.
  const COLOURS = ["#3b6fb6", "#17776e", "#7d5bb5", "#4c7622", "#9a4f94", "#1c7496", "#616e85"];
  const SOURCES = {
    gpu: "timed by the GPU", gpu_marks: "timed by marks on the GPU", host: "timed by the host",
    upper_bound: "an upper bound",
  };

  const colours = new Map();
  for (const kind of data.kinds) {
    if (!["done", "bound"].includes(kind.state) || colours.has(kind.op)) continue;
    colours.set(kind.op, COLOURS[Math.min(colours.size, COLOURS.length - 1)]);
  }
  let last = 1, firstStuck = Infinity;
  for (const row of data.rows) {
    const flat = row.ops;
    row.ops = [];
    for (let i = 0, start = 0; i < flat.length; i += 5) {
      start += flat[i];
      const op = { start, length: flat[i + 1], kind: data.kinds[flat[i + 2]], seq: flat[i + 3], step: flat[i + 4] };
      [op.late, op.parted] = [row.late?.[i / 5], row.parted === i / 5];
      row.ops.push(op);
      if (op.kind.state === "stuck") {
        row.stuck = op;
        firstStuck = Math.min(firstStuck, start);
      }
      last = Math.max(last, start + op.length, start);
    }
  }
  const NAMED = ["culprit", "suspect", "costly", "awaited", "missing"];
  // A slow rank keeps the others waiting in every step, so their whole rows are tinted.
  const tintOf = (row) =>
    row.role === "culprit" ? "culprit-pale" : ["costly", "awaited"].includes(row.role) || (row.role === "waiting" && !hangs) ? "waiting-pale" : null;
  const hangs = firstStuck < Infinity || data.rows.some((row) => "absent" in row);
  const whole = [-0.01 * last, last * (hangs ? 1.3 : 1.01)];
  const median = (values) => values.sort((a, b) => a - b)[values.length >> 1];

  // The last few ops of a usual rank; in a hang, with room to read what each rank waits in.
  function ending() {
    if (data.fromLog) return whole;
    const used = data.rows.filter((row) => row.ops.length);
    const from = Math.min(firstStuck, median(used.map((row) => row.ops.at(-Math.min(OPS_IN_VIEW, row.ops.length)).start)));
    const ends = used.map((row) => row.ops.at(-1)).map((op) => op.start + Math.max(op.length, 0));
    const stuck = used.filter((row) => row.stuck).map((row) => row.stuck.start);
    const absent = data.rows.filter((row) => "absent" in row).map((row) => row.absent);
    const to = hangs ? Math.max(...stuck, ...absent) : median(ends);
    const span = Math.max(to - from, 10);
    return [from - 0.02 * span, to + (hangs ? 0.9 : 0.02) * span];
  }

  let [from, to] = ending();
  let rows, rowHeight, width, height, left, style, pointed = null, drag = null, queued = false;
  // The row and op whose details stay open, and where each finger is.
  let pinned = null, openedAt = "";
  const scrolled = () => `${scrollY} ${scroller.scrollTop}`;
  const fingers = new Map();
  const xOf = (time) => left + ((time - from) / (to - from)) * (width - left);
  const timeAt = (x) => from + ((x - left) / (width - left)) * (to - from);
  const yOf = (index) => AXIS + index * rowHeight - scroller.scrollTop;
  const colour = (name) => style[name] ??= getComputedStyle(canvas).getPropertyValue("--" + name);

  function lengthOf(us) {
    const [scale, unit] = us < 1e3 ? [1, "µs"] : us < 1e6 ? [1e3, "ms"] : us < 1e9 ? [1e6, "s"] : [6e7, "min"];
    return `${Number((us / scale).toPrecision(3))} ${unit}`;
  }

  function clock(time, digits, withDate) {
    const us = Math.round(data.originMs * 1000 + time), date = new Date(Math.floor(us / 1e6) * 1000);
    if (isNaN(date)) return lengthOf(time);
    const fraction = digits ? "." + String(us % 1e6).padStart(6, "0").slice(0, digits) : "";
    return date.toISOString().replace("T", " ").slice(withDate ? 0 : 11, 19) + fraction;
  }

  const nameOf = (op) => op.kind.op + (data.numbered && op.seq ? ` #${op.seq}` : "");
  const isPointed = (op) =>
    pointed && (op === pointed || (op.seq && op.seq === pointed.seq && op.kind.lane && op.kind.lane === pointed.kind.lane));

  // Where an op is drawn. An unfinished op that the rank does not wait in is only a mark.
  function extent(op) {
    const x = xOf(op.start);
    if (op.kind.state === "stuck") return [x, op.length < 0 ? width + 9 : Math.max(x + 2, xOf(op.start + op.length))];
    if (op.kind.state === "open" && hangs) return [x, x + 2];
    return [x, Math.max(x + 2, xOf(op.start + Math.max(op.length, 0)) - 1)];
  }

  const absentFrom = (row) =>
    (row.absentFrom ??= row.ops.reduce((at, op) => (op.kind.state === "done" ? Math.max(at, op.start + op.length) : at), row.absent));

  function label(text, x, end, y, fill) {
    x = Math.max(x, left) + 5;
    if (rowHeight < 13 || end - x < 30) return;
    const fits = Math.floor((end - x - 3) / 6.7);
    pen.fillStyle = fill;
    pen.fillText(text.length > fits ? text.slice(0, fits - 1) + "…" : text, x, y + rowHeight / 2);
  }

  // A line from when the usual rank came to the op, with its arrowhead where this one did.
  function drawLateness(row, top, tall) {
    const y = top + tall / 2, size = Math.min(4, tall / 2);
    pen.fillStyle = colour("late");
    for (const op of row.ops.filter((one) => one.late && one.start >= from && one.start - one.late <= to)) {
      const x = xOf(op.start - op.late), end = xOf(op.start);
      pen.fillRect(x, y - 1, Math.max(end - x - size, 0), 2);
      pen.fill(new Path2D(`M${end} ${y}l${-1.5 * size} ${-size}v${2 * size}z`));
    }
  }

  function drawOps(row, y) {
    const gap = rowHeight > 8 ? 2 : 0, top = y + gap, tall = Math.max(rowHeight - 2 * gap, 1);
    let covered = -Infinity;
    for (const op of row.ops) {
      if (op.start > to) break;
      let [x, end] = extent(op);
      const state = op.kind.state, usual = state === "done" || state === "bound";
      if (end < left || (usual && end < covered + 0.5 && end - x < 3 && !isPointed(op))) continue;
      [x, end] = [Math.max(x, left - 2), Math.min(end, width + 2)];
      covered = usual ? end : -Infinity;
      pen.globalAlpha = state === "bound" ? 0.5 : 1;
      pen.fillStyle = usual ? colours.get(op.kind.op) : colour({ stuck: "waiting", failed: "culprit", open: "text" }[state]);
      const inset = row.stuck && op !== row.stuck && op.start >= row.stuck.start ? 0.75 * tall : 0;
      pen.fillRect(x, top + inset, end - x, tall - inset);
      pen.globalAlpha = 1;
      if (isPointed(op)) {
        pen.strokeStyle = colour("text");
        pen.strokeRect(x, top, end - x, tall);
      }
      if (state !== "stuck" && !inset && end - x > 76) label(nameOf(op), x, end, y, { done: "#fff", bound: colour("text") }[state] ?? colour("panel"));
    }
    if (row.late) drawLateness(row, top, tall);
    if (row.stuck) {
      const [x, end] = extent(row.stuck);
      if (end > left) label(row.says, x + (row.stuck.parted ? 6 : 0), Math.min(end, width), y, "#221500");
    } else if ("absent" in row) {
      const x = Math.min(Math.max(xOf(absentFrom(row)), left), width + 2);
      pen.strokeStyle = colour({ culprit: "culprit", awaited: "late" }[row.role] ?? "faint");
      pen.setLineDash([5, 3]);
      pen.strokeRect(x, top + 0.5, width + 9 - x, tall - 1);
      pen.setLineDash([]);
      label(row.says, x, width, y, pen.strokeStyle);
    } else if (row.says) {
      label(row.says, left, width, y, colour("faint"));
    }
    if ("parted" in row) {
      const size = Math.min(7, tall / 2);
      pen.fillStyle = colour("text");
      pen.fill(new Path2D(`M${xOf(row.ops[row.parted].start) - size} ${top + tall / 2}l${size} ${-size}l${size} ${size}l${-size} ${size}z`));
    }
  }

  function drawAxis() {
    const rough = ((to - from) * (width < 500 ? 110 : 150)) / (width - left), power = 10 ** Math.floor(Math.log10(rough));
    const step = Math.max(1, [1, 2, 5, 10].map((n) => n * power).find((n) => n >= rough));
    const digits = Math.max(0, 6 - Math.floor(Math.log10(step))), offset = Math.round(data.originMs * 1000) % step;
    pen.fillStyle = colour("panel");
    pen.fillRect(0, 0, width, AXIS);
    pen.fillStyle = colour("faint");
    pen.fillText("rank", 6, AXIS / 2);
    const first = Math.ceil((from + offset) / step) * step - offset;
    for (let i = 0; i < 40 && first + i * step < to; i++) {
      const x = Math.round(xOf(first + i * step));
      pen.fillRect(x, 4, 1, AXIS - 4);
      const text = clock(first + i * step, digits);
      if (x + 4 + pen.measureText(text).width <= width) pen.fillText(text, x + 4, AXIS / 2);
    }
  }

  function drawNames(first, end) {
    pen.fillStyle = colour("panel");
    pen.fillRect(0, 0, left, height);
    let free = -Infinity;
    for (let i = first; i < end; i++) {
      const y = yOf(i) + rowHeight / 2, row = rows[i];
      if (y < free) continue;
      free = y + 12;
      pen.fillStyle = colour(row.role === "culprit" ? "culprit" : "text");
      pen.fillText(`${row.rank}${NAMED.includes(row.role) || row.role === "waiting" ? " " + row.mark : ""}`, 6, y);
    }
  }

  function draw() {
    queued = false;
    pen.clearRect(0, 0, width, height);
    const first = Math.floor(scroller.scrollTop / rowHeight);
    const end = Math.min(rows.length, first + Math.ceil(height / rowHeight) + 1);
    for (let i = first; i < end; i++) {
      if (tintOf(rows[i])) {
        pen.fillStyle = colour(tintOf(rows[i]));
        pen.fillRect(0, yOf(i), width, rowHeight);
      }
      drawOps(rows[i], yOf(i));
    }
    drawNames(first, end);
    // Where rows are thinner than a pixel, a culprit must not be lost among them.
    pen.fillStyle = colour("culprit");
    if (rowHeight < 13) rows.forEach((row, i) => row.role === "culprit" && pen.fillRect(left - 8, yOf(i) - 1, width, 3));
    drawAxis();
    if (drag?.far && !drag.moves) {
      pen.fillStyle = "#3b6fb640";
      pen.fillRect(drag.x, 0, drag.now - drag.x, height);
    }
    byId("window").textContent = `${lengthOf(to - from)} from ${data.fromLog ? clock(from, 3) + " by the log's clock" : clock(from, 3, true) + " UTC"}`;
  }

  function redraw() {
    if (!queued) requestAnimationFrame(draw);
    queued = true;
  }

  function layOut() {
    rows = byId("rows-interest").checked ? data.rows : [...data.rows].sort((a, b) => a.rank - b.rank);
    const roomy = rows.length <= 8 ? 30 : 20;
    rowHeight = byId("rows-fit").checked ? Math.min(roomy, (TALLEST - AXIS) / rows.length) : roomy;
    const full = AXIS + rows.length * rowHeight;
    height = Math.min(full, TALLEST);
    canvas.style.height = `${height}px`;
    byId("spacer").style.height = `${full - height}px`;
    width = scroller.clientWidth;
    left = 28 + 7 * String(rows.length).length;
    style = {};
    const scale = devicePixelRatio || 1;
    [canvas.width, canvas.height] = [width * scale, height * scale];
    pen.scale(scale, scale);
    pen.font = "11px ui-monospace, Menlo, Consolas, monospace";
    pen.textBaseline = "middle";
    draw();
  }

  function show(start, end) {
    const [least, most] = [Math.min(whole[0], ending()[0]), Math.max(whole[1], ending()[1])];
    const span = Math.min(Math.max(end - start, 10), most - least);
    from = Math.min(Math.max((start + end - span) / 2, least), most - span);
    to = from + span;
    redraw();
  }
  const zoom = (factor, at = (from + to) / 2) => show(at - (at - from) * factor, at + (to - at) * factor);
  const move = (share) => show(from + share * (to - from), to + share * (to - from));

  function describe(row, op) {
    const lines = [`rank ${row.rank}${row.host ? " on " + row.host : ""}: ${row.part}`];
    if (!op) return [...lines, row.says ?? `${row.ops.length.toLocaleString("en")} ops on record`];
    const { state, source, where, facts } = op.kind;
    let time = op.length < 0 ? "its length was not recorded" : `${lengthOf(op.length)}, ${SOURCES[source] ?? "of unknown source"}`;
    if (state === "stuck" || state === "open") time = op.length < 0 ? "unfinished" : `unfinished after ${lengthOf(op.length)}`;
    if (state === "failed") time = op.length < 0 ? "failed" : `failed after ${lengthOf(op.length)}`;
    // A log gives an op's length in whole milliseconds, and its start is worked back from that.
    const issued = data.fromLog
      ? `issued at about ${clock(op.start, 3)}` + (op.length < 0 ? "" : `, and logged at ${clock(op.start + op.length, 3)}`)
      : `issued at ${clock(op.start, 6)}${op.step < 0 ? "" : ", in step " + op.step}`;
    const late = op.late && `it came ${lengthOf(op.late)} late, and held the others up`;
    return [...lines, nameOf(op) + where, time, late, op.parted && "its first op after the ranks parted", issued, ...facts].filter(Boolean);
  }

  // What is at a point: an op within `reach` pixels, or the rank itself at its name or where it is absent.
  function find({ offsetX: x, offsetY: y }, reach) {
    const row = y > AXIS && rows[Math.floor((y - AXIS + scroller.scrollTop) / rowHeight)];
    if (!row) return null;
    if (x <= left || !row.ops.length) return { row };
    let op, nearest = reach;
    for (const other of row.ops) {
      const [start, end] = extent(other), away = Math.max(start - x, x - end, 0);
      if (away <= nearest && end >= left) [op, nearest] = [other, away];
    }
    if (!(op && nearest === 0) && "absent" in row && timeAt(x) >= absentFrom(row)) return { row };
    return op ? { row, op } : null;
  }

  // Shows the details below the row if they fit there, and otherwise above it.
  function tell(found, stays, x) {
    [pointed, pinned, tip.hidden] = [found?.op, stays ? found : null, !found];
    tip.classList.toggle("pinned", stays);
    openedAt = scrolled();
    byId("tip-text").ariaLive = stays ? "polite" : "off";
    redraw();
    if (!found) return;
    byId("tip-text").textContent = describe(found.row, found.op).join("\n");
    byId("tip-copy").textContent = "Copy";
    const box = canvas.getBoundingClientRect(), y = box.top + yOf(rows.indexOf(found.row));
    const { clientWidth, clientHeight } = document.documentElement;
    const below = y + rowHeight + 6, top = below + tip.offsetHeight + 8 <= clientHeight ? below : y - tip.offsetHeight - 6;
    tip.style.left = `${Math.max(8, Math.min(box.left + x, clientWidth - tip.offsetWidth - 8))}px`;
    tip.style.top = `${Math.max(8, Math.min(top, clientHeight - tip.offsetHeight - 8))}px`;
  }

  // Moves the choice by some rows or ops. Past a row's last op comes what the rank has not entered.
  function step(down, across) {
    const first = data.rows[0], was = pinned ?? { row: first, op: first.stuck ?? ("absent" in first ? undefined : first.ops.at(-1)) };
    let { row, op } = was;
    const choices = () => ("absent" in row || !row.ops.length ? [...row.ops, undefined] : row.ops);
    const within = (list, index) => list[Math.max(0, Math.min(index, list.length - 1))];
    if (pinned && down) {
      const time = op?.start ?? Infinity;
      row = within(rows, rows.indexOf(row) + down);
      const waits = !op || op.kind.state === "stuck";
      op = waits ? row.stuck ?? choices().at(-1) : row.ops.find(isPointed) ?? row.ops.findLast((other) => other.start <= time) ?? row.ops[0];
    } else if (pinned) {
      op = within(choices(), (op ? row.ops.indexOf(op) : row.ops.length) + across);
    }
    const time = op?.start ?? ("absent" in row ? absentFrom(row) : from), y = rows.indexOf(row) * rowHeight;
    if (time < from || time > to) show(time - (to - from) / 2, time + (to - from) / 2);
    scroller.scrollTop = Math.max(Math.min(scroller.scrollTop, y), y + rowHeight + AXIS - height);
    tell({ row, op }, true, xOf(time));
  }

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    canvas.setPointerCapture(event.pointerId);
    const touches = event.pointerType === "touch";
    if (touches) fingers.set(event.pointerId, event.offsetX);
    drag = { x: event.offsetX, now: event.offsetX, moves: event.shiftKey || touches, slack: touches ? 10 : 4, far: fingers.size > 1 };
    if (!pinned) tell(null, false);
  });
  canvas.addEventListener("pointermove", (event) => {
    const x = event.offsetX, before = fingers.get(event.pointerId) ?? drag?.now;
    if (!drag) return pinned || tell(find(event, 2), false, x + 14);
    if (!(drag.far ||= Math.abs(x - drag.x) > drag.slack)) return;
    const other = [...fingers].find(([id]) => id !== event.pointerId)?.[1];
    if (other !== undefined) zoom(Math.max(Math.abs(before - other), 20) / Math.max(Math.abs(x - other), 20), timeAt(other));
    else if (drag.moves) move((before - x) / (width - left));
    if (fingers.has(event.pointerId)) fingers.set(event.pointerId, x);
    drag.now = x;
    redraw();
  });
  function letGo(event) {
    fingers.delete(event.pointerId);
    if (drag && event.type === "pointerup") {
      if (!drag.far) tell(find(event, drag.slack), true, event.offsetX + 14);
      else if (!drag.moves && drag.now !== drag.x) show(...[drag.x, drag.now].sort((a, b) => a - b).map(timeAt));
    }
    if (!fingers.size) drag = null;
    redraw();
  }
  for (const type of ["pointerup", "pointercancel"]) canvas.addEventListener(type, letGo);
  canvas.addEventListener("pointerleave", () => pinned || tell(null, false));
  canvas.addEventListener("wheel", (event) => {
    if (event.ctrlKey || event.metaKey) zoom(Math.exp(Math.max(-50, Math.min(event.deltaY, 50)) / 120), timeAt(event.offsetX));
    else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) move(event.deltaX / width);
    else return;
    event.preventDefault();
  }, { passive: false });
  canvas.addEventListener("keydown", (event) => {
    const keys = {
      w: () => zoom(0.7), s: () => zoom(1 / 0.7), a: () => move(-0.15), d: () => move(0.15),
      arrowleft: () => step(0, -1), arrowright: () => step(0, 1), arrowup: () => step(-1, 0), arrowdown: () => step(1, 0),
      home: () => step(0, -Infinity), end: () => step(0, Infinity), enter: () => step(0, 0), " ": () => step(0, 0),
    };
    const act = !event.ctrlKey && !event.metaKey && !event.altKey && keys[event.key.toLowerCase()];
    if (!act) return;
    event.preventDefault();
    act();
  });
  function close() {
    if (tip.contains(document.activeElement)) canvas.focus({ preventScroll: true });
    tell(null, false);
  }
  addEventListener("keydown", (event) => event.key === "Escape" && close());
  // The details are placed beside their op, so they close when the page or the rows move from under them.
  addEventListener("scroll", () => !tip.hidden && scrolled() !== openedAt && close(), { capture: true });
  addEventListener("resize", () => pinned && tell(pinned, true, tip.offsetLeft - scroller.offsetLeft));
  byId("tip-close").addEventListener("click", close);
  byId("tip-copy").addEventListener("click", () => {
    // Unlike navigator.clipboard, this also works on a page that is served without TLS.
    getSelection().selectAllChildren(byId("tip-text"));
    if (document.execCommand("copy")) byId("tip-copy").textContent = "Copied";
  });
  byId("zoom-in").addEventListener("click", () => zoom(0.5));
  byId("zoom-out").addEventListener("click", () => zoom(2));
  byId("zoom-end").addEventListener("click", () => show(...ending()));
  byId("zoom-all").addEventListener("click", () => show(...whole));
  byId("rows-interest").checked = data.rows.length > 24;
  byId("rows-fit").parentNode.hidden = data.rows.length <= 24;
  for (const id of ["rows-interest", "rows-fit"]) byId(id).addEventListener("change", layOut);
  scroller.addEventListener("scroll", redraw);
  addEventListener("resize", layOut);
  addEventListener("pageshow", () => setTimeout(layOut));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", layOut);

  const states = new Set(data.kinds.map((kind) => kind.state));
  const troubles = [["stuck", "waiting", "waiting"], ["open", "other unfinished op", "text"], ["failed", "failed", "culprit"]];
  const key = [...colours].slice(0, COLOURS.length - 1);
  if (colours.size > key.length) key.push([colours.size > COLOURS.length ? "other ops" : [...colours.keys()].at(-1), COLOURS.at(-1)]);
  for (const [state, name, shade] of troubles) if (states.has(state)) key.push([name, `var(--${shade})`]);
  if (data.rows.some((row) => row.late)) key.push(["→ how late the slow rank came", "var(--late)"]);
  if (data.rows.some((row) => "parted" in row)) key.push(["◆ the first op after the ranks parted", "var(--text)"]);
  if (!hangs && data.rows.some((row) => row.role === "waiting")) key.push(["w: kept waiting", "var(--waiting-pale)"]);
  if (states.has("bound")) key.push(["pale: the length is only an upper bound", COLOURS[0] + "80"]);
  for (const [name, shade] of key) {
    const item = byId("key").appendChild(document.createElement("span"));
    if (/^[→◆]/.test(name)) item.style.color = shade;
    else item.appendChild(document.createElement("i")).style.background = shade;
    item.append(" " + name);
  }
  layOut();
})();
