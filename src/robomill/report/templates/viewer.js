// Runs the page: the list of episodes, the ticks, and the episode that is open.

const ROW_HEIGHT = 66; // px
const USUAL_FPS = 10; // at which an episode plays whose dataset states no frame rate
const CAMERAS_SHARE = 0.38; // of the window's height
const byId = id => document.getElementById(id);
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const dataset = JSON.parse(byId("dataset").textContent);
const episodes = dataset.episodes; // by ascending id. An id is a string, since it may pass 2**53.

let listed = []; // the episodes that the search and the menus leave, in order
let current = null; // the episode that is open
let content = null; // its videos, columns and texts, once they are loaded
let player = null;
let lanes = []; // each has a `show(frame)`
let isPlaying = false;

// Ticks

const storageKey = `robomill check ${location.pathname} ${dataset.source}`;
// Deleting an episode may renumber the others, so a tick is kept only for the same recording.
const identity = episode => JSON.stringify([episode.id, episode.file, episode.checksum]);
const ticked = new Set();

function storedTicks() {
  try {
    return new Set(JSON.parse(localStorage.getItem(storageKey)));
  } catch {
    return new Set(); // the browser allows no storage
  }
}

function restoreTicks() {
  const stored = storedTicks();
  ticked.clear();
  for (const episode of episodes) if (stored.has(identity(episode))) ticked.add(episode);
  showTicks();
}

function tick(chosen, isTicked) {
  const stored = storedTicks(), change = isTicked ? "add" : "delete";
  for (const episode of chosen) {
    ticked[change](episode);
    stored[change](identity(episode));
  }
  byId("hint").textContent = "";
  try {
    localStorage.setItem(storageKey, JSON.stringify([...stored]));
  } catch {
    byId("hint").textContent = "This browser will not remember the ticks, so copy or save them.";
  }
  showTicks();
}

const tickedIds = () => episodes.filter(episode => ticked.has(episode)).map(episode => episode.id);

function showTicks() {
  // The quotes keep a shell from reading the brackets as a pattern.
  byId("override").value = ticked.size ? `'filter.exclude=[${tickedIds().join(",")}]'` : "";
  byId("ticked").textContent = `${ticked.size.toLocaleString("en")} to exclude`;
  for (const id of ["copy", "save", "clear"]) byId(id).disabled = !ticked.size;
  const some = listed.filter(episode => ticked.has(episode)).length;
  byId("tick-shown").checked = some > 0 && some === listed.length;
  byId("tick-shown").indeterminate = some > 0 && some < listed.length;
  byId("exclude").checked = ticked.has(current);
  drawRows();
}

byId("exclude").onchange = event => tick([current], event.target.checked);
byId("tick-shown").onchange = event => tick(listed, event.target.checked);
byId("clear").onclick = () => confirm(`Untick ${count(ticked.size, "episode")}?`) && tick(episodes, false);
byId("copy").onclick = () => {
  byId("override").select();
  // Unlike navigator.clipboard, this also works on a page that is served over plain HTTP.
  const isCopied = document.execCommand("copy");
  byId("hint").textContent = isCopied ? "Copied. Paste it after robomill run." : "Copy the selected text.";
};
byId("save").onclick = () => {
  const href = `data:text/plain,${encodeURIComponent(`${tickedIds().join("\n")}\n`)}`;
  Object.assign(document.createElement("a"), { href, download: "exclude.txt" }).click();
  byId("hint").textContent = "Give the file to a run as filter.exclude=exclude.txt.";
};
addEventListener("storage", restoreTicks); // another tab has the same page

// The list

const hasErrors = episode => episode.findings.some(own => own.severity === "error");
const compareText = new Intl.Collator("en", { numeric: true }).compare;
const ORDERS = {
  id: () => 0,
  findings: (a, b) => hasErrors(b) - hasErrors(a) || b.findings.length - a.findings.length,
  shortest: (a, b) => a.frames - b.frames,
  longest: (a, b) => b.frames - a.frames,
  task: (a, b) => compareText(a.tasks[0] ?? "", b.tasks[0] ?? ""),
};
const codes = [...new Set(episodes.flatMap(episode => episode.findings.map(own => own.code)))].sort();
const FILTERS = new Map([
  ["All episodes", () => true],
  ["Ticked", episode => ticked.has(episode)],
  ["With errors", hasErrors],
  ["With findings", episode => episode.findings.length > 0],
  ["Without findings", episode => !episode.findings.length],
  ...codes.map(code => [code, episode => episode.findings.some(own => own.code === code)]),
]);

/** Returns a test for a search word. A number matches an id, or a whole word of a task. */
function matcher(word) {
  if (!/^\d+$/.test(word)) return episode => episode.text.includes(word);
  const id = String(BigInt(word)), inTask = new RegExp(`\\b${word}\\b`);
  return episode => episode.id === id || episode.tasks.some(task => inTask.test(task));
}

function updateList() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const tests = [FILTERS.get(byId("show").value), ...words.map(matcher)];
  listed = episodes.filter(episode => tests.every(test => test(episode))).sort(ORDERS[byId("sort").value]);
  byId("shown").textContent = listed.length ? `Tick all ${listed.length.toLocaleString("en")} listed` : "No episode matches";
  byId("tick-shown").hidden = !listed.length;
  byId("rows").style.height = `${listed.length * ROW_HEIGHT}px`;
  byId("rows").replaceChildren();
  byId("list").scrollTop = 0;
  showTicks();
}

function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  return seconds < 3600 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

const sharesFiles = new Set(episodes.map(own => own.file)).size < episodes.length;
const badge = (finding, tag = "span") => element(tag, `code ${finding.severity}`, finding.code);
const errorsFirst = findings => [...findings].sort((a, b) => compareText(a.severity, b.severity));

function newRow(place) {
  const episode = listed[place];
  const box = Object.assign(element("input", ""), { type: "checkbox", ariaLabel: `Exclude episode ${episode.id}` });
  const poster = element(episode.hasPoster ? "img" : "div", "poster");
  if (episode.hasPoster) Object.assign(poster, { alt: "", src: `${dataset.folder}/${episode.id}.jpg` });
  const length = episode.fps && episode.frames ? duration(episode.frames / episode.fps) : count(episode.frames, "frame");
  const badges = new Map(errorsFirst(episode.findings).map(own => [own.code + own.severity, badge(own)]));
  const words = element(
    "div",
    "words",
    element("div", "bar", element("strong", "", episode.id), element("span", "quiet", length)),
    line("div", "quiet", episode.tasks[0] ?? (sharesFiles ? "" : episode.file)),
    element("div", "cut", ...badges.values()),
  );
  const row = element("div", "row", element("label", "", box), ...(dataset.cameras.length ? [poster] : []), words);
  Object.assign(row.style, { top: `${place * ROW_HEIGHT}px`, height: `${ROW_HEIGHT}px` });
  Object.assign(row.dataset, { place, id: episode.id });
  box.onchange = () => tick([episode], box.checked);
  row.onclick = event => event.target.closest("label") || openEpisode(episode);
  return row;
}

/** Keeps only the rows that are in view in the document, so that a long list stays quick. */
function drawRows() {
  const { scrollTop, clientHeight } = byId("list"), rows = byId("rows");
  const first = Math.max(0, Math.floor(scrollTop / ROW_HEIGHT) - 3);
  const stop = Math.min(listed.length, Math.ceil((scrollTop + clientHeight) / ROW_HEIGHT) + 3);
  const drawn = new Map([...rows.children].map(row => [+row.dataset.place, row]));
  for (const [place, row] of drawn) if (place < first || place >= stop) row.remove();
  for (let place = stop - 1, next = null; place >= first; place--) {
    next = drawn.get(place) ?? rows.insertBefore(newRow(place), next);
    next.ariaCurrent = listed[place] === current;
    next.querySelector("input").checked = ticked.has(listed[place]);
  }
}

function scrollToCurrent() {
  const top = listed.indexOf(current) * ROW_HEIGHT, list = byId("list");
  if (top >= 0) list.scrollTop = Math.min(top, Math.max(list.scrollTop, top + ROW_HEIGHT - list.clientHeight));
}

byId("search").oninput = byId("show").onchange = byId("sort").onchange = updateList;
byId("list").onscroll = drawRows;

// The open episode

function complain(message) {
  Object.assign(byId("problem"), { textContent: message, hidden: !message });
}

function openEpisode(episode) {
  if (episode === current) return;
  player?.close();
  [current, content, player, lanes] = [episode, null, null, []];
  history.replaceState(null, "", `#${episode.id}`);
  const rate = episode.fps ? `at ${+episode.fps.toPrecision(4)} fps` : `with no stated rate, played at ${USUAL_FPS} fps`;
  const facts = [episode.frames && `${count(episode.frames, "frame")} ${rate}`, episode.file, ...episode.attributes];
  byId("title").textContent = `Episode ${episode.id}`;
  byId("task").textContent = episode.tasks.join(" → ");
  byId("facts").textContent = byId("facts").title = facts.filter(Boolean).join(" · ");
  byId("findings").replaceChildren(...errorsFirst(episode.findings).map(findingBlock));
  for (const id of ["cameras", "timeline", "clock", "texts", "traces", "constant"]) byId(id).replaceChildren();
  byId("cameras").hidden = !episode.frames || !dataset.cameras.length;
  byId("transport").hidden = !episode.frames;
  byId("legend").hidden = true;
  complain(episode.frames ? "" : "Nothing of this episode could be read.");
  scrollToCurrent();
  showTicks();
  if (episode.frames) load(episode);
}

function load(episode) {
  const script = Object.assign(document.createElement("script"), { src: `${dataset.folder}/${episode.id}.js` });
  script.onload = script.onerror = () => {
    script.remove();
    if (episode !== current || content) return;
    // Unlike decodeURIComponent, this takes a name that is not UTF-8.
    const folder = new URLSearchParams(`name=${dataset.folder}`).get("name").split("/")[0];
    complain(`This episode's file did not load. Keep the folder ${folder} beside this page, and reload it.`);
  };
  document.head.append(script);
}

/** Is called by an episode's script, which may arrive after another episode was opened. */
function episodeLoaded(loaded) {
  if (loaded.id !== current.id || content) return;
  content = loaded;
  content.channels = channelsOf(loaded.columns, current.frames, dataset.channels);
  content.cameras = dataset.cameras.map(cameraView);
  content.textLanes = loaded.texts.map(track => textLane(track, current.frames));
  byId("cameras").append(...content.cameras.map(own => own.node));
  byId("texts").append(...content.textLanes.map(own => own.node));
  byId("timeline").append(marks(current.findings, current.frames), ...ticks(current.frames, current.fps));
  byId("timeline").ariaValueMax = current.frames - 1;
  player = new Player(content.cameras.filter(own => own.video), current.frames, dataset.proxyRate, showFrame);
  fitCameras();
  drawTraces();
  player.seek(0);
  setPlaying(isPlaying);
}

function findingBlock(finding) {
  const message = element("p", "", finding.message);
  if (!finding.rows?.length) {
    message.prepend(badge(finding), " ");
    return element("div", "finding", message);
  }
  const button = Object.assign(badge(finding, "button"), { title: "Go to the next place where it occurs" });
  button.onclick = () => {
    setPlaying(false);
    player?.seek((finding.rows.find(([start]) => start > player.frame) ?? finding.rows[0])[0]);
  };
  const names = dataset.channels[finding.role] ?? [];
  const subject = finding.camera ?? finding.channels.map(at => names[at] || `${finding.role}[${at}]`).join(", ");
  return element("div", "finding", lane([button, line("span", "quiet", subject)], marks([finding], current.frames)), message);
}

/** Returns a camera's figure. It names the findings that lie in the frame that it shows. */
function cameraView(camera) {
  const clip = content.videos.find(own => own.camera === camera);
  const { frames = 0, aspect = content.videos[0]?.aspect ?? 4 / 3 } = clip ?? {};
  const flags = element("div", "flags"), node = element("figure", "", line("figcaption", "", camera), flags);
  const video = clip && Object.assign(document.createElement("video"), { muted: true, playsInline: true, preload: "auto" });
  if (video) {
    video.src = URL.createObjectURL(new Blob([fromBase64(clip.content)], { type: "video/mp4" }));
    video.onclick = () => setPlaying(!isPlaying);
    video.addEventListener("error", () => video.isConnected && complain("This browser cannot play the H.264 video."));
    node.prepend(video);
  }
  node.style.setProperty("--aspect", aspect);
  const show = frame => {
    const isHere = own => own.camera === camera && own.rows.some(([start, stop]) => start <= frame && frame < stop);
    flags.replaceChildren(...current.findings.filter(isHere).map(own => badge(own)));
    node.classList.toggle("absent", frame >= frames);
  };
  return { node, video, frames, aspect, show };
}

/** Gives the cameras the greatest height at which they all fit, in as many rows as that takes. */
function fitCameras() {
  if (!content?.cameras.length) return;
  const box = byId("cameras"), gap = 6;
  const room = innerHeight * (content.channels.length ? CAMERAS_SHARE : 1.7 * CAMERAS_SHARE);
  const neededHeight = height => {
    let rows = 0, left = 0;
    for (const { aspect } of content.cameras) {
      const width = Math.ceil(aspect * height);
      if (width > box.clientWidth) return Infinity;
      if (width > left) [rows, left] = [rows + 1, box.clientWidth];
      left -= width + gap;
    }
    return rows * (height + gap) - gap;
  };
  let height = Math.floor(room);
  while (height > 16 && neededHeight(height) > room) height--;
  box.style.setProperty("--height", `${height}px`);
  box.style.minHeight = `${neededHeight(height)}px`; // so that nothing jumps while the next one loads
}

function drawTraces() {
  const { channels } = content, groups = groupChannels(channels, byId("overlay").checked);
  const isConstant = group => group.every(own => own.isConstant);
  const traces = groups.filter(group => !isConstant(group)).map(group => traceLane(group, current.findings, current.frames));
  const constants = groups.filter(isConstant).flat().map(({ role, name, low }) => {
    return `${name.startsWith(role) ? "" : `${role} `}${name} = ${+formatValue(low)}`;
  });
  byId("traces").replaceChildren(...traces.map(own => own.node));
  byId("constant").textContent = constants.length ? `Constant in this episode: ${constants.join(", ")}` : "";
  byId("legend").hidden = !channels.length;
  for (const key of byId("legend").querySelectorAll(".key")) key.hidden = !channels.some(own => key.matches(`.${own.role}`));
  byId("overlay").parentElement.hidden = groupChannels(channels, true).length === channels.length;
  const room = byId("details").getBoundingClientRect().bottom - byId("traces").getBoundingClientRect().top - 50;
  byId("traces").style.setProperty("--lane", `${Math.max(32, Math.min(80, Math.floor(room / traces.length) - 3))}px`);
  lanes = [...content.cameras, ...content.textLanes, ...traces];
  showFrame(player.shown ?? 0);
}

function showFrame(frame) {
  document.querySelector("main").style.setProperty("--cursor", `${(100 * (frame + 0.5)) / current.frames}%`);
  byId("clock").textContent = `${current.fps ? `${(frame / current.fps).toFixed(2)} s · ` : ""}frame\u00a0${frame}`;
  byId("timeline").ariaValueNow = frame;
  for (const own of lanes) own.show(frame);
}

function setPlaying(wanted) {
  isPlaying = wanted;
  byId("play").textContent = isPlaying ? "Pause" : "Play";
  player?.play(isPlaying ? (current.fps ?? USUAL_FPS) * byId("speed").value : 0);
}

function stepFrame(frames) {
  setPlaying(false);
  player?.seek(player.frame + frames);
}

function stepEpisode(step) {
  const next = listed[listed.includes(current) ? listed.indexOf(current) + step : 0];
  if (next) openEpisode(next);
}

byId("play").onclick = () => setPlaying(!isPlaying);
byId("speed").onchange = () => setPlaying(isPlaying);
byId("overlay").onchange = drawTraces;
document.querySelector("main").onpointerdown = event => {
  const track = event.target.closest(".track");
  if (!track || event.button) return;
  const seek = ({ clientX }) => {
    const { left, width } = track.getBoundingClientRect();
    player?.seek(Math.floor(((clientX - left) / width) * current.frames));
  };
  setPlaying(false);
  track.setPointerCapture(event.pointerId);
  track.onpointermove = seek;
  track.onlostpointercapture = () => (track.onpointermove = null);
  seek(event);
};

const KEYS = new Map([
  [" ", () => setPlaying(!isPlaying)],
  ["arrowleft", event => stepFrame(event.shiftKey ? -10 : -1)],
  ["arrowright", event => stepFrame(event.shiftKey ? 10 : 1)],
  ["arrowup", () => stepEpisode(-1)],
  ["arrowdown", () => stepEpisode(1)],
  ["x", () => tick([current], !ticked.has(current))],
  ["/", () => byId("search").select()],
]);
addEventListener("keydown", event => {
  const { target } = event, key = event.key.toLowerCase();
  if (target === byId("search") && ["enter", "arrowdown"].includes(key) && listed.length) {
    event.preventDefault();
    target.blur();
    return openEpisode(listed[0]);
  }
  const isTaken = target.matches("#search, select") || (key === " " && target.matches("button, input, summary"));
  if (isTaken || event.ctrlKey || event.metaKey || event.altKey || !KEYS.has(key)) return;
  event.preventDefault();
  KEYS.get(key)(event);
});
// A control that was used with the pointer gives up the focus, so that the keys work after it.
let usesPointer = false;
addEventListener("pointerdown", () => (usesPointer = true));
addEventListener("keydown", () => (usesPointer = false));
addEventListener("click", ({ target }) => usesPointer && target.matches("button, [type=checkbox], summary") && target.blur());
addEventListener("change", ({ target }) => usesPointer && target.matches("select") && target.blur());
addEventListener("resize", () => (fitCameras(), drawRows()));

// Opening the page

function openLinked() {
  const id = location.hash.slice(1), linked = episodes.find(own => own.id === id);
  openEpisode(linked ?? current ?? episodes[0]);
  if (id && !linked) complain(`The address names episode ${id}, which is not on this page.`);
}

const sum = measure => episodes.reduce((total, episode) => total + measure(episode), 0);
for (const episode of episodes) {
  const found = episode.findings.flatMap(own => [own.code, own.camera ?? ""]);
  episode.text = [...episode.tasks, episode.file, ...episode.attributes, ...found].join("\n").toLowerCase();
}
for (const [name, test] of FILTERS) {
  byId("show").add(new Option(["All episodes", "Ticked"].includes(name) ? name : `${name} (${sum(test).toLocaleString("en")})`, name));
}
const isTimed = episodes.every(own => own.fps || !own.frames);
const total = isTimed ? duration(sum(own => own.frames && own.frames / own.fps)) : count(sum(own => own.frames), "frame");
byId("totals").textContent = `${count(episodes.length, "episode")} · ${total}`;
addEventListener("hashchange", openLinked);
updateList();
restoreTicks();
openLinked();
