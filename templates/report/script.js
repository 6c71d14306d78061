"use strict";

const ERRORS_PER_PAGE = 50;
const collator = new Intl.Collator("en", { numeric: true });

function sortBy(heading) {
  const opposite = { ascending: "descending", descending: "ascending" };
  const direction = opposite[heading.getAttribute("aria-sort")] ?? heading.dataset.first;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", direction);

  const sign = direction === "ascending" ? 1 : -1;
  const compare = (one, other) => {
    if (!("value" in one.dataset)) return sign * collator.compare(one.textContent, other.textContent);
    const [a, b] = [Number(one.dataset.value), Number(other.dataset.value)];
    // Cells without a value go last, in either direction.
    return Number.isNaN(a) - Number.isNaN(b) || sign * (a - b) || 0;
  };
  const body = heading.closest("table").tBodies[0];
  const column = heading.cellIndex;
  body.append(...[...body.rows].sort((a, b) => compare(a.cells[column], b.cells[column])));
}

function enableSwitch(container) {
  const select = container.querySelector("select");
  const show = () =>
    container.querySelectorAll(".panel").forEach((panel, place) => {
      panel.hidden = place !== select.selectedIndex;
    });
  select.addEventListener("change", show);
  show(); // A browser may restore the choice on reload.
}

/** Strings are appended as text nodes, so the data is never read as HTML. */
function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function errorRow({ place, question, gold, answers }, models) {
  const wrong = answers.map(([answer, givers]) => {
    const names = givers.map((giver) => models[giver]).join(", ");
    return element("div", answer ?? "(tie)", " ", element("small", names));
  });
  return element(
    "tr",
    element("td", element("div", question), element("small", place)),
    element("td", gold),
    element("td", ...wrong),
  );
}

function enableErrors() {
  const part = (name) => document.getElementById(`error-${name}`);
  const { models, tasks, relations } = JSON.parse(part("data").textContent);
  const titles = new Map([...part("task").options].map(({ value, text }) => [value, text]));
  const asItem = (task, [relation, question, gold, answers], turn) => ({
    task, relation, question, gold, answers, turn,
    place: [titles.get(task), relations[relation]].filter(Boolean).join(": "),
  });
  // Tasks take turns, so that the first page shows some of each.
  const items = Object.entries(tasks)
    .flatMap(([task, rows]) => rows.map((row, turn) => asItem(task, row, turn)))
    .sort((a, b) => a.turn - b.turn);
  let found = [];

  function showMore() {
    const shown = part("rows").rows.length;
    const next = found.slice(shown, shown + ERRORS_PER_PAGE);
    part("rows").append(...next.map((item) => errorRow(item, models)));
    part("count").value = `${shown + next.length} of ${found.length.toLocaleString("en")} shown`;
    part("more").hidden = shown + next.length === found.length;
  }

  function search() {
    const words = part("search").value.toLowerCase().split(/\s+/);
    const [task, model] = [part("task").value, part("model").value];
    const byModel = ([answer, givers]) => (givers.includes(Number(model)) ? [[answer, [model]]] : []);
    found = items
      .filter((item) => !task || item.task === task)
      .map((item) => (model ? { ...item, answers: item.answers.flatMap(byModel) } : item))
      .filter(({ relation, question, gold, answers }) => {
        const text = [relation, relations[relation], question, gold, ...answers.map(([answer]) => answer)];
        const lowered = text.join(" ").toLowerCase();
        return answers.length > 0 && words.every((word) => lowered.includes(word));
      });
    part("rows").replaceChildren();
    showMore();
  }

  for (const name of ["search", "task", "model"]) part(name).addEventListener("input", search);
  part("more").addEventListener("click", showMore);
  search();
}

for (const heading of document.querySelectorAll(".sortable thead th")) {
  heading.addEventListener("click", () => sortBy(heading));
}
document.querySelectorAll(".switch").forEach(enableSwitch);
for (const link of document.querySelectorAll(".leaders a")) {
  link.addEventListener("click", () => (document.getElementById(decodeURIComponent(link.hash.slice(1))).open = true));
}
enableErrors();
