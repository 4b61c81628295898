// A table that is too wide first lets its short cells wrap. On a phone, its rows next become cards.
function fitTable(table) {
  const overflows = () => table.parentElement.scrollWidth > table.parentElement.clientWidth;
  table.classList.remove("tight", "cards");
  table.classList.toggle("tight", overflows());
  table.classList.toggle("cards", overflows() && matchMedia("(max-width: 67em)").matches);
}

document.addEventListener("DOMContentLoaded", () => {
  const tables = document.querySelectorAll("article table.docutils");
  for (const table of tables) {
    const headers = [...table.querySelectorAll("thead th")].map((cell) => cell.textContent);
    for (const cell of table.querySelectorAll("td")) cell.dataset.label = headers[cell.cellIndex] ?? "";
  }
  const fitAll = () => tables.forEach(fitTable);
  fitAll();
  addEventListener("load", fitAll); // formulas are drawn by then
  addEventListener("resize", fitAll);
});
