"use strict";

const byId = (id) => document.getElementById(id);
const facts = JSON.parse(byId("facts").textContent);
const lineKey = (file, line) => `${file}:${line}`;
const parentOf = (module) => module.slice(0, Math.max(module.lastIndexOf("."), 0));
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

for (const operation of facts.operations) {
  for (const field of facts.sharedFields) operation[field] = facts.shared[operation[field]];
  operation.line = lineKey(operation.source.file, operation.source.line);
  const opTypes = operation.onnx.nodes.map((node) => node.op_type);
  operation.words = [operation.name, operation.operator, ...opTypes].join(" ").toLowerCase();
}

// What the reader has chosen, and the rows of the three views that stand for each operation in sight.
const state = { module: "", opened: new Set([""]), selected: [], rows: new Map() };

// Elements

function element(tag, classes, ...children) {
  const made = document.createElement(tag);
  made.className = classes;
  made.append(...children);
  return made;
}
const span = (classes, text) => element("span", classes, text);
const heading = (text) => element("div", "row heading", span("wide", text));

function linkedRow(operations, title, ...children) {
  const row = element("div", "row link", ...children);
  row.title = title;
  row.classList.toggle("blocked", operations.some((operation) => operation.onnx.blocker));
  row.onclick = () => select(operations, row.parentElement);
  for (const operation of operations) state.rows.get(operation).push(row);
  return row;
}

function fill(id, rows) {
  const fragment = document.createDocumentFragment();
  for (const row of rows) fragment.append(row);
  byId(id).replaceChildren(fragment);
}

function short(amount, unit = "") {
  const power = Math.min(Math.floor(Math.log10(amount || 1) / 3), 5);
  return `${power ? (amount / 1000 ** power).toPrecision(3) : amount} ${" kMGTP"[power].trim()}${unit}`.trim();
}
const exact = (amount) => amount.toLocaleString("en");
const pairs = (object) => Object.entries(object).map(([key, value]) => `${key}=${value}`);
const placeText = (place) => (place.file ? `${place.file}:${place.line}  ${place.code}` : place.code);
const operandsOf = (node) => [...node.inputs, ...pairs(node.attributes)].join(", ");
const nodeText = (node) => `${Object.keys(node.outputs).join(", ")} = ${node.op_type}(${operandsOf(node)})`;

// Cost by module

const submodules = new Map(facts.modules.map((entry) => [entry.module, []]));
for (const entry of facts.modules) if (entry.module) submodules.get(parentOf(entry.module))?.push(entry);

function* moduleRows(entry, depth) {
  const measure = byId("measure").value;
  const inner = submodules.get(entry.module);
  const isOpen = state.opened.has(entry.module);
  const toggle = span("toggle", inner.length ? (isOpen ? "▾" : "▸") : "");
  toggle.style.marginLeft = `${depth * 10}px`;
  const label = element("span", "wide", entry.module.split(".").pop() || facts.model);
  if (entry.module) label.append(span("faint", ` ${entry.type}`));
  const amount = entry[measure] ? short(entry[measure], measure === "parameter_bytes" ? "B" : "") : "";
  const row = element("div", "row link bar", toggle, label, span("", amount));
  row.title = `${entry.module}\n${costText(entry)}`.trim();
  row.style.setProperty("--share", `${(100 * entry[measure]) / (facts[measure] || 1)}%`);
  row.classList.toggle("chosen", entry.module === state.module);
  row.onclick = (event) => {
    if (event.target === toggle) {
      if (!state.opened.delete(entry.module)) state.opened.add(entry.module);
    } else {
      state.module = entry.module;
      state.opened.add(entry.module);
      showViews();
    }
    showModules();
  };
  yield row;
  if (isOpen) for (const child of inner) yield* moduleRows(child, depth + 1);
}

const costText = (cost) =>
  `${exact(cost.multiply_adds)} multiply-adds · ${exact(cost.parameter_bytes)} parameter bytes`;
const showModules = () => fill("modules", facts.modules.length ? moduleRows(facts.modules[0], 0) : []);

// The three linked views

function* sourceRows(operations) {
  const onLine = new Map(operations.map((operation) => [operation.line, []]));
  for (const operation of operations) onLine.get(operation.line).push(operation);
  for (const { file, lines } of facts.listings) {
    if (lines.some(([number]) => onLine.has(lineKey(file, number)))) yield heading(file);
    for (const passage of passagesOf(lines)) {
      if (!passage.some(([number]) => onLine.has(lineKey(file, number)))) continue;
      const margin = Math.min(...passage.map(([, text]) => (text ? text.search(/\S/) : Infinity)));
      for (const [number, text] of passage) {
        const cells = [span("number", number), span("wide", text.slice(margin))];
        const here = onLine.get(lineKey(file, number));
        const cost = here && sum(here.map((operation) => operation.multiply_adds));
        if (cost) cells.push(span("faint", short(cost)));
        yield here ? linkedRow(here, text.trim(), ...cells) : element("div", "row faint", ...cells);
      }
      yield element("div", "row");
    }
  }
}

function passagesOf(lines) {
  const passages = [];
  lines.forEach((line, index) => {
    if (lines[index - 1]?.[0] !== line[0] - 1) passages.push([]);
    passages.at(-1).push(line);
  });
  return passages;
}

function* atenRows(operations) {
  const prefix = state.module ? state.module.length + 1 : 0;
  for (const operation of operations) {
    const name = span("name", (operation.inside.length ? "↳ " : "") + operation.operator.replace(/^aten\./, ""));
    const rest = element("span", "wide", operation.module.slice(prefix), span("faint", ` ${operation.results}`));
    const cost = span("faint", operation.multiply_adds ? short(operation.multiply_adds) : "");
    yield linkedRow([operation], `${operation.name}\n${operation.results}`, name, rest, cost);
  }
  if (!operations.length) yield heading("Nothing matches.");
}

function* onnxRows(operations) {
  const nodes = operations.flatMap((operation) => operation.onnx.nodes.map((node) => [node, operation]));
  for (const [node, operation] of nodes.sort(([a], [b]) => a.position - b.position)) {
    const types = span("wide faint", Object.values(node.outputs).join(", "));
    yield linkedRow([operation], nodeText(node), span("name", node.op_type), types);
  }
}

function showViews() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const isInModule = ({ module }) => !state.module || `${module}.`.startsWith(`${state.module}.`);
  const operations = facts.operations.filter((o) => isInModule(o) && words.every((w) => o.words.includes(w)));
  state.rows = new Map(operations.map((operation) => [operation, []]));
  fill("source", sourceRows(operations));
  fill("aten", atenRows(operations));
  fill("onnx", onnxRows(operations));
  const costliest = operations.reduce((a, b) => (b.multiply_adds > a.multiply_adds ? b : a), operations[0]);
  const first = operations.find((operation) => operation.onnx.blocker) ?? costliest;
  select(first ? [first] : []);
}

function select(operations, clickedView) {
  state.selected = operations;
  for (const row of document.querySelectorAll("main > :not(#costs) .chosen")) row.classList.remove("chosen");
  for (const operation of operations) for (const row of state.rows.get(operation)) row.classList.add("chosen");
  for (const view of ["source", "aten", "onnx"].map(byId)) {
    const row = view.querySelector(".chosen");
    const offset = row && row.offsetTop - view.scrollTop;
    // Not scrollIntoView, which would also scroll the notebook around the page.
    if (row && view !== clickedView && (offset < 0 || offset > view.clientHeight - row.offsetHeight)) {
      view.scrollTop = row.offsetTop - view.clientHeight / 3;
    }
  }
  byId("details").replaceChildren(...(operations.length ? detailsOf(operations[0]) : []));
}

// One operation in detail

function block(title, lines, classes = "") {
  const text = lines.filter(Boolean).join("\n");
  return text ? [element("h3", "", title), element("pre", classes, text)] : [];
}

const originOf = (step) => step && (step.source ? placeText(step.source) : "in PyTorch's C++");

function stepsOf({ steps }) {
  const lines = steps.flatMap((step, index) => {
    const isNewLine = steps.some(({ source }) => source) && originOf(step) !== originOf(steps[index - 1]);
    const result = span("faint", `  ${step.result}${step.updates && `  updates ${step.updates}`}\n`);
    const comment = isNewLine ? [span("comment", `# ${step.source?.code ?? originOf(step)}\n`)] : [];
    if (isNewLine) comment[0].title = originOf(step);
    return [...comment, span("name", step.name), ` = ${step.call}`, result];
  });
  return steps.length ? [element("h3", "", "Steps"), element("pre", "code", ...lines)] : [];
}

function kernelText({ source, operator, dispatch_key, backend }) {
  return `${placeText(source)}  (${operator}, ${dispatch_key}${backend && `, backend ${backend}`})`;
}

function detailsOf(operation) {
  const { onnx } = operation;
  const call = `${operation.operator}(${pairs(operation.arguments).join(", ")}) → ${operation.results.join(", ")}`;
  const cost = { ...operation, parameter_bytes: sum(Object.values(operation.parameters)) };
  const computation = [
    ...block("Blocks the export", [onnx.blocker], "blocked"),
    ...block(operation.name, [operation.name && call, ...operation.inside.map((place) => `inside ${place}`)]),
    ...stepsOf(operation),
    ...block("In gathers, multiplications and additions", [operation.equivalent], "code"),
  ];
  const whereabouts = [
    ...block("Cost", [costText(cost), operation.caveat]),
    ...block("Passes", [onnx.passes.length && onnx.lowered_to.length && `lowered to ${onnx.lowered_to.join(", ")}`, ...onnx.passes]),
    ...block("PyTorch's decomposition", [operation.decomposition && placeText(operation.decomposition)]),
    ...block("Lowering", operation.lowerings.map(placeText)),
    ...block("Kernel in eager", operation.kernels.map(kernelText)),
    ...block("ONNX", onnx.nodes.map(nodeText)),
  ];
  return [element("div", "", ...computation), element("div", "", ...whereabouts)];
}

// Start

document.title = `${facts.model} · fx2onnx explain`;
byId("model").textContent = facts.model;
byId("totals").textContent = [
  `${short(facts.multiply_adds)} multiply-adds`,
  `${short(facts.parameter_bytes, "B")} of parameters`,
  `${exact(facts.operations.length)} operations`,
  `${exact(sum(facts.operations.map(({ onnx }) => onnx.nodes.length)))} ONNX nodes at opset ${facts.opset}`,
  ...pairs(facts.sizes),
].join(" · ");
fill("problems", [
  ...facts.blockers.map((text) => element("pre", "blocked", `Cannot be exported: ${text}`)),
  ...(facts.quantization ? [element("pre", "", facts.quantization.text)] : []),
  ...facts.warnings.map((text, index) =>
    element("pre", "", `Warning: ${text}\n  Kind: ${facts.warning_kinds[index] ?? "other"}`)),
]);
byId("search").oninput = showViews;
byId("measure").onchange = showModules;
byId("aten").onkeydown = (event) => {
  const inSight = [...state.rows.keys()];
  const next = inSight[inSight.indexOf(state.selected[0]) + { ArrowDown: 1, ArrowUp: -1 }[event.key]];
  if (next) {
    event.preventDefault();
    select([next]);
  }
};
showModules();
showViews();
