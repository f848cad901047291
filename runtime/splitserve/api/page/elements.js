// Elements and numbers. Strings only ever become text nodes, so nothing that a model or a worker says is markup.

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const percent = (share) => `${100 * share}%`;
const amount = (number) => number.toLocaleString("en", { maximumFractionDigits: number < 10 ? 1 : 0 });
const counted = (number, noun) => `${amount(number)} ${noun}${number === 1 ? "" : "s"}`;
const duration = (seconds) => (seconds < 1 ? `${amount(1000 * seconds)} ms` : `${amount(seconds)} s`);
const size = (bytes) => (bytes < 2 ** 30 ? `${amount(bytes / 2 ** 20)} MiB` : `${amount(bytes / 2 ** 30)} GiB`);
