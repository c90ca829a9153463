// Builds the lanes: traces, texts and findings along an episode's frames.

const MOST_POINTS = 2000; // in a trace, beyond which it keeps each stretch's lowest and highest
const MOST_TICKS = 10;

/** Makes an element. Strings among `children` become text, and are never parsed as HTML. */
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** Makes an element of one line, whose whole text shows when the pointer rests on it. */
function line(tag, className, text) {
  return Object.assign(element(tag, `cut ${className}`, text), { title: text });
}

function svgElement(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

function fromBase64(text) {
  const binary = atob(text), bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return bytes;
}

function formatValue(value) {
  if (!Number.isFinite(value) || value === 0) return String(value);
  const size = Math.abs(value);
  return size < 1e-3 || size >= 1e6 ? value.toExponential(1) : size >= 1e3 ? value.toFixed(0) : value.toPrecision(4);
}

/** Splits packed columns into channels. `names` has the channels' names by role. */
function channelsOf(columns, frames, names) {
  return columns.flatMap(({ role, itemSize, content }) => {
    const all = new (itemSize === 4 ? Float32Array : Float64Array)(fromBase64(content).buffer);
    const width = all.length / frames, stated = names[role]?.length === width ? names[role] : [];
    return Array.from({ length: width }, (_, index) => {
      const values = all.subarray(index * frames, (index + 1) * frames);
      const finite = values.filter(Number.isFinite);
      const low = finite.reduce((a, b) => Math.min(a, b), Infinity);
      const high = finite.reduce((a, b) => Math.max(a, b), -Infinity);
      const isConstant = frames > 1 && low === high && finite.length === frames;
      return { role, index, name: stated[index] || `${role}[${index}]`, values, low, high, isConstant };
    });
  });
}

/** Groups channels into lanes. With `overlay`, a state and an action of one name share a lane. */
function groupChannels(channels, overlay) {
  const byName = new Map();
  for (const channel of channels) byName.set(channel.name, [...(byName.get(channel.name) ?? []), channel]);
  return channels.flatMap(channel => {
    const alike = byName.get(channel.name);
    const isPair = overlay && alike.length === 2 && alike[0].role !== alike[1].role;
    return !isPair ? [[channel]] : channel === alike[0] ? [alike] : [];
  });
}

/** Returns an SVG path with frame i at x = i + 0.5, which has a gap where a value is not finite. */
function tracePath(values, low, high) {
  const step = Math.ceil(values.length / MOST_POINTS);
  const y = value => (high > low ? 92 - (84 * (value - low)) / (high - low) : 50).toFixed(1);
  let path = "", isDrawing = false;
  for (let start = 0; start < values.length; start += step) {
    let least = start, most = start;
    for (let row = start + 1; row < Math.min(start + step, values.length); row++) {
      if (values[row] < values[least]) least = row;
      if (values[row] > values[most]) most = row;
    }
    for (const row of new Set([Math.min(least, most), Math.max(least, most)])) {
      const isFinite = Number.isFinite(values[row]), point = `${row + 0.5} ${y(values[row])}`;
      if (isFinite) path += isDrawing ? `L${point}` : `M${point}h0`;
      isDrawing = isFinite;
    }
  }
  return path;
}

/** Lays an element over the half-open range of rows on a track. */
function placed(made, [start, stop], frames) {
  made.style.left = `${(100 * start) / frames}%`;
  made.style.width = `${(100 * (stop - start)) / frames}%`;
  return made;
}

function marks(findings, frames) {
  const all = new DocumentFragment();
  for (const { rows = [], severity, code } of findings) {
    for (const own of rows) all.append(Object.assign(placed(element("div", `mark ${severity}`), own, frames), { title: code }));
  }
  return all;
}

function lane(labels, ...onTrack) {
  return element("div", "lane", element("div", "bar", ...labels), element("div", "track", ...onTrack));
}

/** Returns the lane of some channels, and a function that shows their values at a frame. */
function traceLane(channels, findings, frames) {
  const low = Math.min(...channels.map(own => own.low)), high = Math.max(...channels.map(own => own.high));
  const plot = svgElement("svg", { viewBox: `0 0 ${frames} 100`, preserveAspectRatio: "none" });
  plot.append(...channels.map(own => svgElement("path", { class: own.role, d: tracePath(own.values, low, high) })));
  const isAbout = ({ camera, role, channels: indices }) =>
    !camera && (!role || channels.some(own => own.role === role && indices.includes(own.index)));
  const name = line("span", "name", channels[0].name);
  name.title += `: ${channels.map(own => `${own.role} channel ${own.index}`).join(", ")}`;
  const values = channels.map(own => element("span", `value ${own.role}`));
  const bounds = [element("span", "bound", formatValue(high)), element("span", "bound low", formatValue(low))];
  return {
    node: lane([name, ...values], marks(findings.filter(isAbout), frames), plot, ...bounds),
    show: frame => channels.forEach((own, at) => (values[at].textContent = formatValue(own.values[frame]))),
  };
}

/** Returns the lane of a text that changes, and a function that shows the text at a frame. */
function textLane({ name, spans }, frames) {
  const current = line("span", "name", "");
  const blocks = spans.filter(([start, stop]) => stop > start).map(own => placed(line("div", "span", own[2]), own, frames));
  const textAt = frame => spans.filter(([start, stop]) => start <= frame && frame < stop).map(own => own[2]).join(" · ");
  return {
    node: lane([line("span", "quiet", name), current], ...blocks),
    show: frame => (current.textContent = current.title = textAt(frame)),
  };
}

/** Returns the timeline's labels, at round numbers of seconds, or of frames if `fps` is unknown. */
function ticks(frames, fps) {
  const length = frames / (fps ?? 1), power = 10 ** Math.floor(Math.log10(length / MOST_TICKS));
  const step = Math.max([1, 2, 5, 10].find(own => length / (own * power) <= MOST_TICKS) * power, fps ? 0 : 1);
  return Array.from({ length: Math.ceil(length / step - 0.4) }, (_, at) => {
    const tick = element("span", "tick", `${+(at * step).toPrecision(3)}${fps ? " s" : ""}`);
    tick.style.left = `${(100 * (at * step * (fps ?? 1) + 0.5)) / frames}%`;
    return tick;
  });
}
