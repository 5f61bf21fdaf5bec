"use strict";
// Text enters the page only as text nodes, never as markup.
const byId = (id) => document.getElementById(id);
const { kinds, remedies, findings, flags, datasets } = JSON.parse(byId("content").textContent);
const AT_A_TIME = 25;
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const tone = (remedy) => (remedy === "trim" || remedy === "lower_weight" ? "mild" : "bad");

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) node.append(child);
  return node;
}
const html = (tag, className, ...children) => fill(document.createElement(tag), { class: className }, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function plot({ range, curves }, episode) {
  const shades = episode.flaws
    .filter(([, first, end]) => end - first < 0.95 * episode.length)
    .map(([, first, end, , remedy]) => {
      const width = Math.max(6, (1000 * (end - first)) / episode.length);
      return svg("rect", { class: tone(remedy), x: (1000 * first) / episode.length, width, height: 285 });
    });
  const lines = curves.map(([, isAction, text]) => {
    const levels = [...atob(text)];
    const points = levels.map((level, i) => `${(1000 * (i + 0.5)) / levels.length},${270 - level.charCodeAt(0)}`);
    return svg("polyline", { class: isAction ? "action" : "state", points: points.join(" ") });
  });
  const names = curves.map(([name, isAction]) => html("span", isAction ? "action" : "state", name));
  return [
    html("div", "label", names, html("span", "", range.join(" to "))),
    svg("svg", { viewBox: "0 0 1000 285", preserveAspectRatio: "none", role: "img" }, shades, lines),
  ];
}

function strip([camera, pictures], episode, seconds) {
  const figures = pictures.map(([frame, jpeg]) => {
    const isBad = episode.flaws.some(([, first, end, , , own]) => own === camera && first <= frame && frame < end);
    const image = fill(html("img", ""), { src: `data:image/jpeg;base64,${jpeg}`, alt: `Frame ${frame}` }, []);
    return html("figure", isBad ? "bad" : "", image, html("figcaption", "", `${seconds(frame)} s`));
  });
  return [html("div", "label", camera), html("div", "strip", figures)];
}

function card({ dataset, episode, rank }) {
  const seconds = (frame) => (frame / dataset.fps).toFixed(1);
  const flaws = episode.flaws.map(([kind, first, end, message, remedy]) => {
    const when = ` ${seconds(first)}–${seconds(end)} s · ${remedies[remedy]}`;
    return html("li", tone(remedy), html("b", "", kinds[kind]), html("span", "muted", when), html("p", "", message));
  });
  const about = html(
    "div", "",
    html("h3", "", `Episode ${episode.index} `, html("span", "muted", `#${rank} · ${seconds(episode.length)} s`)),
    html("p", "muted", datasets.length > 1 ? `${dataset.name}: ` : "", dataset.tasks[episode.task]),
    flaws.length ? html("ul", "", flaws) : html("p", "", "Nothing found."),
  );
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((share) => html("span", "", `${seconds(share * episode.length)} s`));
  const alone = `For its pictures, check it with --dataset.episodes=[${episode.index}].`;
  const views = html(
    "div", "",
    Object.entries(episode.cameras ?? {}).flatMap((each) => strip(each, episode, seconds)),
    episode.plots ? [...episode.plots.flatMap((each) => plot(each, episode)), html("div", "axis", ticks)] : [],
    episode.cameras ? [] : html("p", "muted", alone),
  );
  return html("article", "", about, views);
}

const all = datasets.flatMap((dataset) => dataset.episodes.map((episode, i) => ({ dataset, episode, rank: i + 1 })));
all.sort((one, other) => !one.episode.flaws.length - !other.episode.flaws.length || one.rank - other.rank);
const has = (kind) => ({ episode }) => !kind || episode.flaws.some((flaw) => flaw[0] === kind);
let chosen = "", matches = all;

function showMore() {
  const list = byId("episodes");
  list.append(...matches.slice(list.childElementCount, list.childElementCount + AT_A_TIME).map(card));
  const left = matches.length - list.childElementCount;
  byId("more").textContent = `Show more (${left.toLocaleString("en")} left)`;
  byId("more").hidden = !left;
}

function filter() {
  const text = byId("search").value.trim().toLowerCase();
  matches = all.filter(has(chosen)).filter(({ dataset, episode }) =>
    /^\d+$/.test(text) ? episode.index === +text : dataset.tasks[episode.task].toLowerCase().includes(text));
  for (const button of byId("filters").querySelectorAll("button")) {
    button.setAttribute("aria-pressed", button.value === chosen);
  }
  byId("episodes").replaceChildren();
  showMore();
}

document.title = `${datasets.map((dataset) => dataset.name).join(", ")} · Paceline check`;
for (const { name, fps, episodes, notes } of datasets) {
  const minutes = episodes.reduce((sum, episode) => sum + episode.length, 0) / fps / 60;
  const flawed = episodes.filter((episode) => episode.flaws.length).length;
  const size = `: ${count(episodes.length, "episode")}, ${minutes.toFixed(1)} minutes. `;
  byId("summary").append(
    html("p", "", html("b", "", name), size, `Something was found in ${flawed ? flawed.toLocaleString("en") : "none"}.`),
    ...notes.map((note) => html("p", "mild", html("b", "", "Advice: "), note)),
  );
}
for (const { severity, message, remedy } of findings) {
  const title = html("b", "", severity === "fault" ? "Fault: " : "Warning: ");
  byId("summary").append(html("p", severity === "fault" ? "bad" : "mild", title, `${message} ${remedy}`));
}
byId("advice").hidden = !flags.length;
byId("flags").textContent = flags.join(" \\\n");
byId("copy").onclick = () => {
  getSelection().selectAllChildren(byId("flags"));
  navigator.clipboard?.writeText(byId("flags").textContent).then(() => (byId("copy").textContent = "Copied"));
};
for (const [kind, title] of [["", "All"], ...Object.entries(kinds)]) {
  const number = all.filter(has(kind)).length;
  const button = fill(html("button", "", `${title} ${number.toLocaleString("en")}`), { value: kind }, []);
  button.onclick = () => {
    chosen = kind;
    filter();
  };
  if (number) byId("search").before(button);
}
byId("search").oninput = filter;
byId("more").onclick = showMore;
filter();
