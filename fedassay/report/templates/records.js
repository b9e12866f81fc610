// The table of all records: search, sort and page. Cells are only ever set as text.
const PAGE = 25;
const section = document.getElementById("records");
const rows = JSON.parse(section.querySelector("script").textContent);
const search = section.querySelector("input");
const headings = [...section.querySelectorAll("th")];
const [previous, next] = section.querySelectorAll("[data-step]");
const collator = new Intl.Collator(undefined, { numeric: true });
let start = 0;

function shown(cell) {
  if (typeof cell !== "number") return cell;
  return cell && Math.abs(cell) < 1e-4 ? cell.toExponential(2) : cell.toPrecision(3);
}

function draw() {
  const wanted = search.value.trim().toLowerCase();
  const matches = (cell) => typeof cell === "string" && cell.toLowerCase().includes(wanted);
  const found = rows.filter((row) => row.some(matches));
  const body = section.querySelector("tbody");
  body.replaceChildren();
  for (const row of found.slice(start, start + PAGE)) {
    const line = body.insertRow();
    row.forEach((cell, column) => {
      const className = column === row.length - 1 ? cell : headings[column].className;
      Object.assign(line.insertCell(), { textContent: shown(cell), className });
    });
  }
  const end = Math.min(start + PAGE, found.length);
  section.querySelector("output").textContent =
    end ? `${start + 1} to ${end} of ${found.length}` : "No record matches";
  previous.disabled = !start;
  next.disabled = end === found.length;
}

headings.forEach((heading, column) => heading.addEventListener("click", () => {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const compare = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));
  rows.sort((a, b) => sign * compare(a[column], b[column]));
  headings.forEach((other) => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  start = 0;
  draw();
}));
for (const button of [previous, next]) {
  button.addEventListener("click", () => { start += PAGE * button.dataset.step; draw(); });
}
search.addEventListener("input", () => { start = 0; draw(); });
section.hidden = false;
draw();
