// The chat box. It uses the same API as any client, and writes all text as text.

const DOUBLE_PRESS_MS = 500;
const TOO_LONG = ["context_length_exceeded", "body_too_large"];
const ADVICE = {
  message: "This message is too long for the model's context. Shorten it and send it again.",
  conversation: "This chat no longer fits the model's context. Press New chat, or send less.",
  reply: "This chat has filled the model's context. Press New chat to go on.",
};

let messages = [];
let running = null; // the AbortController of the turn under way
let sentAt = 0; // when a message was last sent, or 0 if the box has been edited since

const apiError = (message, code) => Object.assign(new Error(message), { code });

async function failureOf(response) {
  const error = (await response.json().catch(() => null))?.error;
  return apiError(`${response.status}: ${error?.message ?? response.statusText}`, error?.code);
}

// Yields a stream's chunks. A comment of the form ": name: value" revises a response header.
async function* chunksOf(response, onHeader) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unread + piece.value).split("\n");
    unread = lines.pop();
    for (const line of lines) {
      const header = line.match(/^: ([\w-]+): (.+)/);
      if (header) onHeader(header[1], header[2]);
      if (!line.startsWith("data: ")) continue;
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw apiError(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
  throw new Error("The reply was cut off.");
}

// Follows the reply, unless the reader has scrolled up.
function following(change) {
  const turns = byId("turns");
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < 40;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

// As the message box grows, it pushes the conversation up instead of covering its end.
let turnsHeight = 0;
new ResizeObserver(([{ target: turns }]) => {
  turns.scrollTop += Math.max(turnsHeight - turns.clientHeight, 0);
  turnsHeight = turns.clientHeight;
}).observe(byId("turns"));

function showHeader(turn, name, value) {
  if (name === "x-request-id") setText(turn.querySelector(".request-id"), value);
  if (name === "x-warmturn-cold") setText(turn.querySelector(".cold"), value);
  if (name === "x-warmturn-route") {
    const label = turn.querySelector(".route");
    label.textContent = label.dataset.route = value;
  }
  if (name === "x-warmturn-decode") {
    const label = turn.querySelector(".served-by");
    label.classList.toggle("moved", label.textContent !== "");
    label.append(label.textContent ? `, moved to ${value}` : value);
  }
}

function showFirstToken(turn, ttft) {
  const time = ttft < 1000 ? `${Math.round(ttft)} ms` : `${(ttft / 1000).toFixed(2)} s`;
  setText(turn.querySelector(".ttft"), `TTFT ${time}`);
  turn.querySelector(".help").hidden = false;
}

function showChunk(turn, chunk, sinceFirst) {
  const { delta = {}, finish_reason: finish } = chunk.choices[0] ?? {};
  if (delta.reasoning_content) turn.querySelector(".reasoning").append(delta.reasoning_content);
  if (delta.content) turn.querySelector(".reply").append(delta.content);
  if (finish === "length") setText(turn.querySelector(".ending"), "reached the length limit");
  if (!chunk.usage) return;
  const { prompt_tokens: prompt, completion_tokens: made } = chunk.usage;
  const reused = chunk.usage.prompt_tokens_details.cached_tokens;
  setText(turn.querySelector(".reused"), `${count(reused)} of ${count(prompt)} tokens reused`);
  turn.querySelector(".reused").style.setProperty("--share", `${(100 * reused) / prompt}%`);
  if (made > 1 && sinceFirst > 0) {
    const speed = Math.round((1000 * (made - 1)) / sinceFirst);
    setText(turn.querySelector(".speed"), `${count(speed)} tokens/s`);
  }
}

// Whether a reply that reached its length limit did so because the context is full.
async function fillsContext(usage, signal) {
  try {
    const { data } = await (await call("v1/models", { signal })).json();
    return usage.total_tokens >= (data[0].max_model_len ?? Infinity);
  } catch {
    return false; // the reply is whole, and only goes without advice
  }
}

async function stream(turn, conversation, signal) {
  const sent = performance.now();
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({
      messages: conversation,
      stream: true,
      stream_options: { include_usage: true },
    }),
    signal,
  });
  if (!response.ok) throw await failureOf(response);
  const onHeader = (name, value) => following(() => showHeader(turn, name, value));
  for (const [name, value] of response.headers) onHeader(name, value);
  let first, finish, usage;
  for await (const chunk of chunksOf(response, onHeader)) {
    if (first === undefined) {
      first = performance.now();
      following(() => showFirstToken(turn, first - sent));
    }
    following(() => showChunk(turn, chunk, performance.now() - first));
    finish ??= chunk.choices[0]?.finish_reason;
    usage ??= chunk.usage;
  }
  if (finish === "length" && (await fillsContext(usage, signal))) {
    following(() => setText(turn.querySelector(".advice"), ADVICE.reply));
  }
}

function showFailure(turn, error, isFirstTurn) {
  // The browser's own words for a failed connection name no cause.
  const cause = error instanceof TypeError ? "The router cannot be reached." : error.message;
  setText(turn.querySelector(".error"), cause);
  if (TOO_LONG.includes(error.code)) {
    setText(turn.querySelector(".advice"), isFirstTurn ? ADVICE.message : ADVICE.conversation);
  }
  byId("turns").scrollTop = byId("turns").scrollHeight;
}

function setRunning(controller) {
  running = controller;
  byId("send").ariaDisabled = String(Boolean(controller));
  byId("stop").hidden = !controller;
  byId("turns").ariaBusy = String(Boolean(controller));
}

// A turn joins the conversation if it ended well, or was stopped with something said.
async function send(text) {
  const turn = fromTemplate("turn");
  const question = { role: "user", content: text };
  const said = (name) => turn.querySelector(name).textContent;
  const conversation = messages; // "New chat" may replace it meanwhile
  const controller = new AbortController();
  setText(turn.querySelector(".user"), text);
  turn.classList.add("running");
  byId("turns").append(turn);
  byId("turns").scrollTop = byId("turns").scrollHeight;
  setRunning(controller);
  let kept = true;
  try {
    await stream(turn, [...conversation, question], controller.signal);
  } catch (error) {
    const stopped = controller.signal.aborted;
    if (stopped) following(() => setText(turn.querySelector(".ending"), "stopped"));
    else showFailure(turn, error, conversation.length === 0);
    kept = stopped && said(".reply") !== "";
  }
  if (kept) {
    const reply = { content: said(".reply"), reasoning_content: said(".reasoning") || null };
    conversation.push(question, { role: "assistant", ...reply });
  } else if (turn.isConnected) {
    turn.classList.add("dropped");
    byId("message").value ||= text;
  }
  turn.classList.remove("running");
  setRunning(null);
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = byId("message").value;
  if (running || !text.trim()) return;
  // A message that fails at once is back in the box in time for a second Enter or tap.
  if (Math.abs(Date.now() - sentAt) < DOUBLE_PRESS_MS) return;
  sentAt = Date.now();
  byId("message").value = "";
  byId("message").focus();
  send(text);
});
byId("message").addEventListener("input", () => (sentAt = 0));
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!event.repeat) byId("composer").requestSubmit();
});
// Pressing Send leaves the focus in the message box, even if the press is ignored.
byId("send").addEventListener("mousedown", (event) => event.preventDefault());
// A click made by a key has no `detail`. It must not move the focus to the message box, where a
// second Enter would send the draft.
byId("stop").addEventListener("click", (event) => {
  running?.abort();
  byId(event.detail ? "message" : "turns").focus();
});
byId("clear").addEventListener("click", (event) => {
  running?.abort();
  messages = [];
  byId("turns").replaceChildren();
  if (event.detail) byId("message").focus();
});
