"use strict";
// Whatever comes from the server goes into the page as a text node, never as markup.

const MOST_QUEUES = 50, MOST_NODES = 200, MOST_TASKS = 8;
const NODE_COLOURS = { working: "good", idle: "faint", starting: "faint" };

const $ = (id) => document.getElementById(id);
const number = (value, digits = 0) => value.toLocaleString("en-US", { maximumFractionDigits: digits });
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((a, b) => a + b, 0);

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function duration(seconds) {
  const whole = Math.round(seconds);
  const [big, small] = whole < 3600 ? ["min", "s"] : ["h", "min"];
  const count = whole < 3600 ? whole : Math.floor(whole / 60);
  if (whole < 60) return `${number(seconds, seconds < 10 ? 1 : 0)} s`;
  return `${Math.floor(count / 60)} ${big}` + (count % 60 ? ` ${count % 60} ${small}` : "");
}

// The unit of time in which a rate is at least 1.
function unitOf(perSecond) {
  if (!perSecond || perSecond >= 1) return ["second", 1];
  return perSecond * 60 >= 1 ? ["minute", 60] : ["hour", 3600];
}

function withRest(items, most, draw, noun) {
  const rest = items.length - most;
  return [...items.slice(0, most).map(draw), ...(rest > 0 ? [element("div", "faint", `and ${counted(rest, noun)}`)] : [])];
}

function showFigures({ tasks, nodes, rate, seconds_left, more_to_come, uri, uptime }) {
  const total = tasks.added - tasks.cancelled;
  const [unit, seconds] = unitOf(rate);
  const texts = {
    server: `${uri} · up for ${duration(uptime)}`,
    total: `of ${number(total)}${more_to_come ? " so far" : ""}`,
    cpus: `on ${counted(sum(nodes.map((node) => node.cpus)), "cpu")}`,
    rate: number(rate * seconds, rate * seconds < 10 ? 1 : 0),
    unit: `per ${unit}`,
    left: seconds_left === null ? "–" : duration(seconds_left),
  };
  for (const state of ["done", "failed", "running", "waiting"]) texts[state] = number(tasks[state]);
  for (const [id, text] of Object.entries(texts)) $(id).textContent = text;
  $("failed").className = tasks.failed ? "failed" : "";
  for (const part of $("bar").children) part.style.width = `${(100 * tasks[part.className]) / (total || 1)}%`;
  const share = Math.floor((100 * (tasks.done + tasks.failed)) / total);
  document.title = total && !more_to_come ? `${share}% · pyqs` : "pyqs";
}

function showChart({ step, done, failed }) {
  const chart = $("chart"), { width, height } = chart.getBoundingClientRect();
  const rates = done.map((count, at) => (count + failed[at]) / step);
  const [unit, seconds] = unitOf(Math.max(...rates));
  const peak = Math.max(1, ...rates.map((rate) => rate * seconds));
  const power = 10 ** Math.floor(Math.log10(peak));
  const top = power * [1, 2, 3, 4, 6, 8, 10].find((factor) => factor * power >= peak);
  const left = 12 + 7.5 * number(top).length, floor = height - 22, steps = Math.max(30, done.length);
  const pitch = (width - left) / steps, y = (value) => floor - ((floor - 8) * value) / top;
  const shapes = [0, top / 2, top].flatMap((value) => [
    shape("line", { x1: left, x2: width, y1: y(value), y2: y(value) }),
    shape("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, number(value, 1)),
  ]);
  const ticks = [5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600];
  const apart = (90 * step) / pitch, tick = ticks.find((each) => each >= apart) ?? 86400 * Math.ceil(apart / 86400);
  for (let time = 0; left + (time / step) * pitch < width - 40; time += tick) {
    shapes.push(shape("text", { x: left + (time / step) * pitch, y: height - 4 }, duration(time)));
  }
  done.forEach((count, at) => {
    const good = (count * seconds) / step, all = rates[at] * seconds;
    const bar = { x: left + at * pitch, width: pitch * 0.8, opacity: at === done.length - 1 ? 0.4 : 0.9 };
    const tip = () => shape("title", {}, `${number(count)} done, ${number(failed[at])} failed in ${duration(step)}`);
    if (count) shapes.push(shape("rect", { ...bar, class: "done", y: y(good), height: floor - y(good) }, tip()));
    if (failed[at]) {
      const tall = Math.max(2, y(good) - y(all));
      shapes.push(shape("rect", { ...bar, class: "failed", y: y(good) - tall, height: tall }, tip()));
    }
  });
  chart.replaceChildren(...shapes);
  $("chart-unit").textContent = `tasks per ${unit}, since the start`;
}

function drawTask(task) {
  return element("div", "task row",
    element("span", "faint", `#${task.number}`),
    element("span", "grow", task.note ?? ""),
    task.attempt > 1 ? element("span", "warn", `attempt ${task.attempt}`) : "",
    element("span", "faint", duration(task.seconds)));
}

function drawNode(node) {
  const facts = [`node ${node.number}`, counted(node.cpus, "cpu"), node.gpus && counted(node.gpus, "gpu"),
    ...node.groups.map((group) => `group ${group}`), `${number(node.done)} done`];
  const longestFirst = [...node.running].sort((a, b) => b.seconds - a.seconds);
  return element("div", "node",
    element("div", "row",
      element("b", "", node.host),
      element("span", "grow faint", facts.filter(Boolean).join(" · ")),
      element("span", `pill ${NODE_COLOURS[node.state] ?? "warn"}`, node.state)),
    ...withRest(longestFirst, MOST_TASKS, drawTask, "more task"));
}

function drawQueue(queue) {
  const reason = queue.reason || (queue.paused ? "the queue is paused" : "");
  return element("tr", "",
    element("td", "", element("b", "", queue.name), element("div", reason.endsWith("busy") ? "faint" : "warn", reason)),
    ...["ready", "delayed", "running", "buried"].map((state) =>
      element("td", queue[state] ? "" : "faint", number(queue[state]))));
}

// A failure's element is kept from one snapshot to the next, with what the reader has opened or selected in it.
let failureElements = new Map();

function showFailures(failures) {
  failureElements = new Map(failures.map((failure, place) => {
    const key = `${failure.task}\n${failure.error}`;
    const details = failureElements.get(key) ?? Object.assign(element("details", "",
      element("summary", "row", element("span", "pill failed"), element("span", "grow", failure.error)),
      element("p", "faint", `First in ${failure.task} on ${failure.host}`),
      element("pre", "", failure.traceback || failure.error)), { open: place === 0 });
    details.querySelector(".pill").textContent = `${number(failure.count)} ×`;
    return [key, details];
  }));
  const wanted = [...failureElements.values()], list = $("failures");
  if (!wanted.length) list.replaceChildren(element("div", "faint", "No task has failed."));
  else if (wanted.length !== list.children.length || wanted.some((each, at) => each !== list.children[at])) {
    list.replaceChildren(...wanted);
  }
}

function show(snapshot) {
  const size = (queue) => queue.ready + queue.delayed + queue.running + queue.buried;
  const { nodes, queues } = snapshot;
  if (queues.length > MOST_QUEUES) queues.sort((a, b) => size(b) - size(a));
  showFigures(snapshot);
  showChart(snapshot.throughput);
  $("nodes").replaceChildren(...withRest(nodes, MOST_NODES, drawNode, "more node"));
  if (!nodes.length) $("nodes").append(element("div", "warn", "No node is connected."));
  $("queues").replaceChildren(...withRest(queues, MOST_QUEUES, drawQueue, "smaller queue"));
  showFailures(snapshot.failures);
}

async function refresh() {
  const snapshot = await fetch(`status${location.search}`, { signal: AbortSignal.timeout(10000) })
    .then((response) => (response.ok ? response.json() : null))
    .catch(() => null);
  setTimeout(refresh, snapshot && !document.hidden ? 1000 : 5000);
  document.body.className = snapshot ? "" : "lost";
  $("link").className = `pill ${snapshot ? "good" : "warn"}`;
  $("link").textContent = snapshot ? "live" : "the server has ended or cannot be reached";
  if (snapshot) show(snapshot);
}

$("metrics").href = `metrics${location.search}`;
refresh();
