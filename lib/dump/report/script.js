// The report's behaviour. Text from the model reaches the page only as text nodes.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const kernels = data.plan?.kernels ?? [];
const lastStage = data.stages.length - 1;
const timeOf = (kernel) => data.milliseconds[kernel.name];
const timed = kernels.filter((kernel) => timeOf(kernel) !== undefined).sort((a, b) => timeOf(b) - timeOf(a));
const totalTime = timed.reduce((sum, kernel) => sum + timeOf(kernel), 0);
const state = { stage: null, selected: null, matches: [], view: { x: 0, y: 0, scale: 1 } };

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const row = (cells, properties = {}) => element("tr", properties, ...cells.map((cell) => element("td", {}, cell)));
const section = (title, rows) => (rows.length ? [element("h2", {}, title), element("table", {}, ...rows)] : []);
const showBytes = (bytes) => (bytes < 1e6 ? `${(bytes / 1e3).toFixed(1)} kB` : `${(bytes / 1e6).toFixed(1)} MB`);
const showTime = (ms) => (ms < 1 ? `${(ms * 1e3).toFixed(1)} \u00b5s` : `${ms.toFixed(2)} ms`);

// ---- The graphs

function drawnNodes(graph) {
  const inner = (node) => (node.op === "fused" ? [] : (node.regions ?? []).flatMap(drawnNodes));
  return graph.nodes.filter((node) => node.op !== "constant").flatMap((node) => [node, ...inner(node)]);
}

const membersOf = (node) => (node.op === "fused" ? drawnNodes(node.regions[0]) : [node]);
const namesOf = (node) => [...node.origins, ...membersOf(node).flatMap((each) => each.outputs.map((v) => v.name))];

// Numbers shift from pass to pass, so nodes are told apart by what they are and which constants they read.
function signatureOf(node, constants) {
  const types = node.outputs.map((value) => value.type);
  const weights = node.inputs.map((id) => constants.get(id));
  return JSON.stringify([node.op, node.attrs, node.impl, node.config, node.origins, types, weights]);
}

function analyseStages() {
  let before = new Map();
  return data.stages.map(({ dump, drawing }, number) => {
    const nodes = drawnNodes(dump.graph);
    const weights = dump.graph.nodes.filter((node) => node.op === "constant");
    const constants = new Map(weights.map((node) => [node.outputs[0].id, node.attrs.value]));
    const after = new Map();
    const changed = new Set();
    for (const node of nodes) {
      const signature = signatureOf(node, constants);
      if (!after.has(signature)) after.set(signature, []);
      after.get(signature).push(node);
      if (!before.get(signature)?.pop() && number > 0) changed.add(node);
    }
    const removed = [...before.values()].flat();
    before = after;
    const { svg, ranOutOfTime } = data.drawings[drawing];
    return { number, pass: dump.pass, drawing: svg, ranOutOfTime, nodes, changed, removed };
  });
}

const stages = analyseStages();
const kernelsByNode = new Map(kernels.map((kernel) => [kernel.node, kernel]));
const kernelOf = (node) => (state.stage.number === lastStage ? kernelsByNode.get(node.id) : undefined);
const shapeOf = (node) => $(`n${node.id}`);

// ---- Pan and zoom

function applyView() {
  const { x, y, scale } = state.view;
  $("scene")?.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
}

function zoomAt(x, y, factor) {
  const { view } = state;
  state.view = { x: x - (x - view.x) * factor, y: y - (y - view.y) * factor, scale: view.scale * factor };
  applyView();
}

function centreOn(shape, scale) {
  zoomAt(0, 0, scale / state.view.scale);
  const [box, canvas] = [shape.getBoundingClientRect(), $("canvas").getBoundingClientRect()];
  state.view.x += canvas.x + canvas.width / 2 - (box.x + box.width / 2);
  state.view.y += canvas.y + canvas.height / 2 - (box.y + box.height / 2);
  applyView();
}

function fitAll() {
  if (!$("scene")) return;
  const [box, canvas] = [$("scene").getBBox(), $("canvas").getBoundingClientRect()];
  centreOn($("scene"), Math.min(canvas.width / box.width, canvas.height / box.height, 1.4) * 0.95);
}

function showTop() {
  if (!$("scene")) return;
  centreOn($("p0") ?? $("scene"), 1.2);
  state.view.y += $("canvas").getBoundingClientRect().y + 12 - $("scene").getBoundingClientRect().y;
  applyView();
}

function listenToPointer(canvas) {
  let travelled = 0;
  canvas.onpointerdown = () => (travelled = 0);
  canvas.onpointermove = (event) => {
    if (event.buttons !== 1) return;
    travelled += Math.abs(event.movementX) + Math.abs(event.movementY);
    state.view.x += event.movementX;
    state.view.y += event.movementY;
    applyView();
  };
  canvas.onclick = (event) => {
    const id = event.target.closest(".node")?.id;
    if (travelled < 5) select(state.stage.nodes.find((node) => `n${node.id}` === id));
  };
  canvas.onwheel = (event) => {
    if (!$("scene")) return;
    event.preventDefault();
    const box = canvas.getBoundingClientRect();
    zoomAt(event.clientX - box.x, event.clientY - box.y, Math.exp(-event.deltaY / 500));
  };
}

// ---- The side panel

function consideredRows(node) {
  const cost = (option) => option.seconds ?? Infinity;
  const options = [...(node.considered ?? [])].sort((a, b) => cost(a) - cost(b) || 0);
  const chosen = options.find((option) => node.impl && !option.refusal && `${option.impl}.`.startsWith(`${node.impl}.`));
  return options.map((option) => {
    const verdict = option.refusal ? `not legal: ${option.refusal}` : `about ${showTime(option.seconds * 1e3)}`;
    return row([option.impl, verdict], { className: option === chosen ? "chosen" : "" });
  });
}

function opRow(node) {
  const attrs = Object.entries(node.attrs).map(([name, value]) => `${name}=${value}`);
  return row([node.op, [...node.outputs.map((value) => value.type), ...attrs].join("\n")]);
}

function kernelRows(kernel) {
  const rows = [["implementation", kernel.impl], ["config", kernel.config]];
  rows.push(["work", `${(kernel.flops / 1e6).toFixed(1)} MFLOP on ${showBytes(kernel.bytes)}`]);
  if (timeOf(kernel) !== undefined) rows.push(["measured", shareOfTime(kernel)]);
  return rows.filter(([, text]) => text).map((cells) => row(cells));
}

const shareOfTime = (kernel) => `${showTime(timeOf(kernel))} (${((100 * timeOf(kernel)) / totalTime).toFixed(1)}%)`;

// A file of generated code holds several functions, so it opens at this one.
function sourcesOf(name) {
  const mention = new RegExp(`\\b${name}\\b`);
  const files = Object.entries(data.sources).filter(([, text]) => mention.test(text));
  return files.map(([file, text]) => {
    const listing = element("pre");
    const ontoggle = () => {
      const rest = element("span", {}, text.slice(text.lastIndexOf("\n", text.search(mention)) + 1));
      listing.replaceChildren(text.slice(0, text.length - rest.textContent.length), rest);
      listing.scrollTop = rest.offsetTop - listing.offsetTop;
    };
    const title = file.startsWith(`${name}.`) ? file : `${name} in ${file}`;
    return element("details", { ontoggle }, element("summary", {}, title), listing);
  });
}

function describeNode(node) {
  const kernel = kernelOf(node);
  const members = membersOf(node);
  return [
    element("h2", {}, kernel?.name ?? node.op),
    element("table", {}, ...(kernel ? kernelRows(kernel) : [])),
    ...section("From the ONNX nodes", node.origins.map((name) => row([name]))),
    ...section("Results", node.outputs.map((value) => row([value.name || value.id, value.type]))),
    ...section("Implementations considered", members.flatMap(consideredRows)),
    ...(kernel ? [element("h2", {}, "Source"), ...kernel.functions.flatMap(sourcesOf)] : []),
    ...section("Ops", members.map(opRow)),
  ];
}

function describeStage(stage) {
  const kMostRows = 200;
  const cells = (node) => [node.op, node.origins.join("\n")];
  const link = (node) => row(cells(node), { className: "link", onclick: () => reveal(node) });
  const slow = (kernel) => row([kernel.name, shareOfTime(kernel)], { className: "link", onclick: () => revealKernel(kernel) });
  return [
    element("h2", {}, `After ${stage.pass}`),
    element("p", { className: "quiet" }, `${stage.nodes.length} nodes, not counting constants. Click one for its details.`),
    ...section("Slowest kernels", stage.number === lastStage ? timed.slice(0, 10).map(slow) : []),
    ...section(`New or changed: ${stage.changed.size}`, [...stage.changed].slice(0, kMostRows).map(link)),
    ...section(`Gone: ${stage.removed.length}`, stage.removed.slice(0, kMostRows).map((node) => row(cells(node)))),
  ];
}

// ---- Selection, search and passes

function select(node) {
  document.querySelector(".selected")?.classList.remove("selected");
  state.selected = node;
  if (node) shapeOf(node).classList.add("selected");
  $("details").replaceChildren(...(node ? describeNode(node) : describeStage(state.stage)));
  const now = node ? kernels.indexOf(kernelOf(node)) : -1;
  for (const block of $("arena").querySelectorAll("rect")) {
    block.classList.toggle("live", block.temporary.first_kernel <= now && now <= block.temporary.last_kernel);
  }
}

function reveal(node) {
  select(node);
  if ($("scene")) centreOn(shapeOf(node), Math.max(state.view.scale, 1.2));
  else shapeOf(node).scrollIntoView();
}

function revealKernel(kernel) {
  if (state.stage.number !== lastStage) showStage(lastStage);
  reveal(state.stage.nodes.find((node) => node.id === kernel.node));
}

function markMatches() {
  const query = $("search").value.toLowerCase();
  const matches = (node) => query && namesOf(node).some((name) => name.toLowerCase().includes(query));
  for (const shape of document.querySelectorAll(".match")) shape.classList.remove("match");
  state.matches = state.stage.nodes.filter(matches);
  for (const node of state.matches) shapeOf(node).classList.add("match");
  $("matches").textContent = query && `${state.matches.length} matching`;
}

function revealNextMatch() {
  const { matches, selected } = state;
  if (matches.length) reveal(matches[(matches.indexOf(selected) + 1) % matches.length]);
}

function draw(stage) {
  $("canvas").className = stage.drawing ? "" : "list";
  if (!stage.drawing) {
    const line = (node) => element("p", { id: `n${node.id}`, className: "node" }, `${node.op}  ${node.origins.join(", ")}`);
    return $("canvas").replaceChildren(...stage.nodes.map(line));
  }
  const graph = new DOMParser().parseFromString(stage.drawing, "image/svg+xml").querySelector("g");
  for (const tooltip of graph.querySelectorAll("title")) tooltip.remove();
  $("canvas").replaceChildren(svgElement("svg", {}, svgElement("g", { id: "scene" }, graph)));
}

function colour(stage) {
  for (const node of stage.changed) shapeOf(node).classList.add("changed");
  const byTime = stage.number === lastStage && timed.length > 0;
  for (const kernel of byTime ? timed : []) {
    const shape = $(`n${kernel.node}`);
    shape.classList.add("timed");
    shape.style.setProperty("--heat", `hsl(18 100% ${100 - (38 * timeOf(kernel)) / timeOf(timed[0])}%)`);
  }
  $("legend").textContent = `${byTime ? "Darker orange: more time" : "Green: changed by this pass"}. Square corners: one fused kernel.`;
}

function showStage(number) {
  const followed = state.selected?.origins ?? [];
  const stage = (state.stage = stages[number]);
  [...$("passes").children].forEach((button, i) => button.classList.toggle("current", i === number));
  const notices = [data.failure];
  if (stage.ranOutOfTime) {
    notices.push("Graphviz ran out of time, so this graph is only listed. To allow more, set KILN_DRAWING_SECONDS.");
  } else if (!stage.drawing) {
    notices.push("Graphviz's dot is missing or failed, so the graph is only listed.");
  }
  if (Object.keys(data.milliseconds).length && timed.length < kernels.length) {
    notices.push("The profile lacks some of these kernels. Was its module built with the same flags?");
  }
  $("notice").textContent = notices.filter(Boolean).join("\n");
  $("notice").hidden = !$("notice").textContent;
  draw(stage);
  colour(stage);
  markMatches();
  applyView();
  // The selection follows its ONNX node from pass to pass.
  const heirs = stage.nodes.filter((node) => node.origins.includes(followed[0]));
  const heir = heirs.find((node) => membersOf(node).some((member) => member.considered)) ?? heirs[0];
  if (heir) return reveal(heir);
  select(null);
  showTop();
}

function passButton(stage) {
  const changes = stage.changed.size + stage.removed.length ? `+${stage.changed.size} \u2212${stage.removed.length}` : "";
  const properties = { className: changes || stage.number === 0 ? "" : "idle", onclick: () => showStage(stage.number) };
  return element("button", properties, element("span", {}, stage.pass), element("span", {}, changes));
}

// ---- Memory

function plotMemory({ arena_bytes: arenaBytes, temporaries }) {
  // Buffers that are sized at run time are stacked above the arena, at their typical sizes.
  const slotSizes = [];
  for (const { slot, bytes } of temporaries) if (slot !== undefined) slotSizes[slot] = Math.max(slotSizes[slot] ?? 0, bytes);
  const startOfSlot = (slot) => slotSizes.slice(0, slot).reduce((sum, bytes) => sum + bytes, arenaBytes);
  const total = startOfSlot(slotSizes.length);
  if (total === 0) return;
  const blocks = temporaries.map((temporary) => {
    const { name, bytes, first_kernel: first, last_kernel: last } = temporary;
    const top = 1 - ((temporary.offset ?? startOfSlot(temporary.slot)) + bytes) / total;
    const tooltip = svgElement("title", {}, `${name || "unnamed"}: ${showBytes(bytes)}, from ${kernels[first].name}`);
    const block = svgElement("rect", { x: first, width: last - first + 1, y: 100 * top, height: (100 * bytes) / total }, tooltip);
    return Object.assign(block, { temporary, onclick: () => revealKernel(kernels[first]) });
  });
  const growing = total > arenaBytes ? `, and typically ${showBytes(total - arenaBytes)} sized at run time` : "";
  $("arena").append(
    element("p", { className: "quiet" }, `Arena of ${showBytes(arenaBytes)}${growing}: offset (up) over ${kernels.length} kernels (across)`),
    svgElement("svg", { viewBox: `0 0 ${kernels.length} 100`, preserveAspectRatio: "none" }, ...blocks),
  );
}

// ---- Start. The address may name a pass and a search: report.html#pass=fuse&find=conv1

$("passes").append(...stages.map(passButton));
if (data.plan) plotMemory(data.plan);
listenToPointer($("canvas"));
$("fit").onclick = fitAll;
$("search").oninput = () => {
  markMatches();
  if (state.matches.length) reveal(state.matches[0]);
};
document.onkeydown = (event) => {
  if (event.target === $("search")) return event.key === "Enter" ? revealNextMatch() : undefined;
  const next = state.stage.number + { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (stages[next]) showStage(next);
};

const address = new URLSearchParams(location.hash.slice(1));
showStage(stages.find((stage) => stage.pass === address.get("pass"))?.number ?? lastStage);
$("search").value = address.get("find") ?? "";
$("search").oninput();
