// The chat box. Its stream is OpenAI's, with events of one more kind: the answer's journey so far.

const SUGGESTIONS = [
  ["Explain how rainbows form", "A short prompt, which one worker answers alone", "Explain how rainbows form."],
  [
    "Tell a story from a long brief",
    "A long prompt, which a prefill worker computes if there is one",
    "Write a story about a lighthouse keeper named Mara, who lives alone on a rock in the North Sea. One night, in " +
      "the worst storm of the year, the lamp goes out while a ship is near. Tell what she does to keep the light " +
      "burning until morning, who is on the ship, and what they say to her when the sea is calm again.",
  ],
];

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("the connection ended before the answer did");
}

class AnswerView {
  reasoning = element("div", "reasoning");
  text = element("div", "text");
  error = element("div", "error");
  journey = element("div", "journey");
  element = element("article", "answer", this.reasoning, this.text, this.error, this.journey);
  numMigrations = 0;

  take({ journey, choices, error }) {
    if (error) throw new Error(error.message);
    if (journey) {
      const migrations = journey.stages.filter((stage) => stage.name === "migration" && stage.engine);
      for (const stage of migrations.slice(this.numMigrations)) this.markSeam(stage);
      this.numMigrations = migrations.length;
      showJourney(this.journey, journey);
    }
    const delta = choices?.[0]?.delta;
    if (delta?.reasoning_content) this.reasoning.append(delta.reasoning_content);
    if (delta?.content) this.text.append(delta.content);
  }

  markSeam(migration) {
    const seam = element("span", "seam pill migration");
    seam.dataset.label = `${migration.source} → ${migration.engine}`;
    (this.reasoning.firstChild && !this.text.firstChild ? this.reasoning : this.text).append(seam);
  }
}

class Chat {
  history = [];
  asking = null; // ends the answer that is under way
  messages = byId("messages");
  question = byId("question");

  constructor(callServer) {
    this.callServer = callServer;
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      this.send();
    };
    this.question.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.send();
    };
    byId("stop").onclick = () => this.asking?.abort();
    byId("new-chat").onclick = () => this.clear();
    for (const [title, note, question] of SUGGESTIONS) {
      const button = element("button", "", title, element("small", "", note));
      button.onclick = () => this.ask(question);
      byId("suggestions").append(button);
    }
  }

  send() {
    if (this.asking || !this.question.value.trim()) return;
    this.ask(this.question.value);
    this.question.value = "";
  }

  clear() {
    this.asking?.abort();
    this.history = [];
    this.messages.replaceChildren();
    this.question.focus();
  }

  async ask(question) {
    const { history } = this; // a new chat gets another list, which a late answer cannot join
    const turn = { role: "user", content: question };
    const view = new AnswerView();
    this.messages.append(element("div", "question", question), view.element);
    this.messages.scrollTop = this.messages.scrollHeight;
    this.setAsking(new AbortController(), view);
    try {
      const body = JSON.stringify({ messages: [...history, turn] });
      const response = await this.callServer("ui/chat", { method: "POST", body, signal: this.asking.signal });
      for await (const event of eventsOf(response)) this.following(() => view.take(event));
    } catch (error) {
      if (error.name !== "AbortError") this.following(() => view.error.append(`The answer failed: ${error.message}`));
    }
    if (view.text.textContent) history.push(turn, { role: "assistant", content: view.text.textContent });
    this.setAsking(null, view);
  }

  setAsking(controller, view) {
    this.asking = controller;
    view.element.setAttribute("aria-busy", controller !== null);
    byId("send").hidden = controller !== null;
    byId("stop").hidden = controller === null;
  }

  // Keeps the end in view, unless the reader has scrolled up. Once a frame, since each look lays the page out.
  following(change) {
    const list = this.messages;
    if (!this.frame) {
      const isAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 40;
      this.frame = requestAnimationFrame(() => {
        if (isAtEnd) list.scrollTop = list.scrollHeight;
        this.frame = null;
      });
    }
    change();
  }
}
