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

/** Keeps controls in the address, so that Back, a reload and a link show what they name. */
function followAddress(controls, show) {
  const restore = () => {
    const query = new URLSearchParams(location.search);
    for (const control of controls) {
      control.value = query.get(control.name) ?? "";
      if (control.selectedIndex < 0) control.selectedIndex = 0;
    }
    show();
  };
  for (const control of controls) {
    control.addEventListener("input", () => {
      show();
      const address = new URL(location);
      if (control.value) address.searchParams.set(control.name, control.value);
      else address.searchParams.delete(control.name);
      history.replaceState(null, "", address);
    });
  }
  for (const event of ["pageshow", "popstate"]) addEventListener(event, restore);
}

function enableSwitch(container) {
  const select = container.querySelector("select");
  followAddress([select], () =>
    container.querySelectorAll(".panel").forEach((panel, place) => {
      panel.hidden = place !== select.selectedIndex;
    }),
  );
}

/** Opens the folded parts around the place that a link names. */
function unfold(hash) {
  const target = document.getElementById(decodeURIComponent(hash.slice(1)));
  for (let part = target; part; part = part.parentElement) {
    if (part.tagName === "DETAILS") part.open = true;
  }
  target?.scrollIntoView();
}

/** Marks the menu's link to the section that is being read. */
function followReader() {
  const links = [...document.querySelectorAll("nav a")];
  const hasBegun = (link) => document.querySelector(link.hash).getBoundingClientRect().top < innerHeight / 3;
  const current = links.findLast(hasBegun) ?? links[0];
  for (const link of links) link.ariaCurrent = link === current ? "true" : null;
}

async function copyCommand(button) {
  const command = button.previousElementSibling;
  getSelection().selectAllChildren(command);
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Press Ctrl+C"; // The browser keeps the clipboard from this page.
  }
}

/** Strings are appended as text nodes, so the data is never read as HTML. */
function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

/** Marks the words in which a sentence differs from a similar one. */
function marked(text, other) {
  const [words, others] = [text, other].map((sentence) => sentence.split(/(?= )/));
  // shared[i][j] is the length of the longest common subsequence of the words from i and from j on.
  const shared = Array.from({ length: words.length + 1 }, () => Array(others.length + 1).fill(0));
  for (let i = words.length - 1; i >= 0; i--) {
    for (let j = others.length - 1; j >= 0; j--) {
      const withoutOne = Math.max(shared[i + 1][j], shared[i][j + 1]);
      shared[i][j] = words[i] === others[j] ? shared[i + 1][j + 1] + 1 : withoutOne;
    }
  }
  if (2 * shared[0][0] < Math.min(words.length, others.length)) return [text];
  let j = 0;
  return words.map((word, i) => {
    while (j < others.length && word !== others[j] && shared[i][j + 1] > shared[i + 1][j]) j++;
    if (word !== others[j]) return element("mark", word);
    j++;
    return word;
  });
}

function errorRow({ place, question, gold, errors }) {
  const wrong = errors.map(({ answer, remark, models }) => {
    const said = remark ? [element("i", remark)] : marked(answer, gold);
    return element("div", ...said, " ", element("small", models.join(", ")));
  });
  const rival = errors.find(({ answer }) => answer)?.answer ?? gold;
  const cells = [
    element("td", element("div", question), element("small", place)),
    element("td", ...marked(gold, rival)),
    element("td", ...wrong),
  ];
  [cells[1].dataset.label, cells[2].dataset.label] = ["Right answer", "What went wrong"];
  return element("tr", ...cells);
}

function enableErrors() {
  const part = (name) => document.getElementById(`error-${name}`);
  const { models, tasks, relations } = JSON.parse(part("data").textContent);
  const titles = new Map([...part("task").options].map(({ value, text }) => [value, text]));
  const asError = ([answer, remark, numbers]) => ({ answer, remark, models: numbers.map((n) => models[n]) });
  const asItem = (task, [relation, question, gold, errors], turn) => ({
    task, relation, question, gold, turn,
    errors: errors.map(asError),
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
    part("rows").append(...next.map(errorRow));
    part("count").value = `${shown + next.length} of ${found.length.toLocaleString("en")} shown`;
    part("more").hidden = shown + next.length === found.length;
  }

  function search() {
    const words = part("search").value.toLowerCase().split(/\s+/);
    const [task, model] = [part("task").value, part("model").value];
    const byModel = (error) => (error.models.includes(model) ? [{ ...error, models: [model] }] : []);
    found = items
      .filter((item) => !task || item.task === task)
      .map((item) => (model ? { ...item, errors: item.errors.flatMap(byModel) } : item))
      .filter(({ relation, place, question, gold, errors }) => {
        const shown = [relation, place, question, gold, ...errors.flatMap(Object.values)];
        const text = shown.join(" ").toLowerCase();
        return errors.length > 0 && words.every((word) => text.includes(word));
      });
    part("rows").replaceChildren();
    showMore();
  }

  followAddress(["search", "task", "model"].map(part), search);
  part("more").addEventListener("click", showMore);
}

function onClick(selector, act) {
  for (const node of document.querySelectorAll(selector)) node.addEventListener("click", () => act(node));
}

onClick(".sortable thead th", sortBy);
onClick(".command button", copyCommand);
onClick(".leaders a", (link) => unfold(link.hash));
document.querySelectorAll(".switch").forEach(enableSwitch);
enableErrors();
unfold(location.hash);
followReader();
addEventListener("hashchange", () => unfold(location.hash));
addEventListener("scroll", followReader);
// For browsers in which the style sheet cannot unfold them.
addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((part) => (part.open = true)));
