// Polls /health, /v1/queue, /v1/me and /v1/requests, and shows their replies.
//
// Whatever the server sends goes into the page through `textContent`, and so is never markup.

const POLL_MS = 2000;
// The use and the recent requests are fetched this often, and whenever a request starts or ends.
const SLOW_POLL_MS = 6000;
const POLL_TIMEOUT_MS = 10_000;
const MAX_LIVE_ROWS = 20;
const RECENT_ROWS_AT_FIRST = 5;

// A reverse proxy may serve the page under a path. A client's base URL may end in /key/KEY.
const [, BASE_PATH, KEY_IN_PATH] = location.pathname.match(/^(.*?)(?:\/key\/([^/]+))?\/*$/);
const BASE_URL = location.origin + BASE_PATH;
const STORAGE_NAME = `inferqueue-key ${BASE_PATH}`;

const $ = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");

// This is replaced when the key changes, so that a late reply for the old key can be ignored.
let session;
let pollTimer;

// Talking to the server

class ApiError extends Error {
  constructor(status, error) {
    super(error?.message ?? `The server answered with status ${status}.`);
    this.status = status;
    this.code = error?.code;
  }
}

/** Returns the JSON of a route. /health describes the server in a 503 too. */
async function api(path, options = {}) {
  const headers = session.key ? { Authorization: `Bearer ${session.key}` } : {};
  const response = await fetch(BASE_URL + path, { headers, cache: "no-store", ...options });
  const body = await response.json().catch(() => null);
  if (body && (response.ok || body.status)) return body;
  throw new ApiError(response.status, body?.error);
}

function describeError(error) {
  return error instanceof ApiError ? error.message : "The server cannot be reached.";
}

async function poll() {
  clearTimeout(pollTimer);
  const current = session;
  if (document.hidden || current.isPolling) return;
  current.isPolling = true;
  const options = { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) };
  let health, queue, me, failure;
  try {
    health = await api("/health", options);
    if (!current.needsKey) {
      queue = await api(`/v1/queue?limit=${MAX_LIVE_ROWS}`, options);
      const ids = queue.data.map((request) => request.id).join();
      if (ids !== current.liveIds || performance.now() > current.slowPollAt) {
        me = await api("/v1/me", options);
        Object.assign(current, { liveIds: ids, slowPollAt: performance.now() + SLOW_POLL_MS });
      }
    }
  } catch (error) {
    failure = error;
  }
  current.isPolling = false;
  if (current !== session) return;
  pollTimer = setTimeout(poll, POLL_MS);

  if (failure?.status === 401 || failure?.status === 403) askForKey(failure);
  showServer(health, queue);
  $("signed-in").classList.toggle("stale", Boolean(failure));
  if (queue) showLiveRequests(queue);
  if (me) {
    showCaller(me);
    loadRecentRequests();
  }
}

// The key

/** Reads or writes the remembered key. A browser may forbid storage, and then it is not kept. */
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

const rememberedKey = () => withStorage((storage) => storage.getItem(STORAGE_NAME));
const forgetRememberedKey = () => withStorage((storage) => storage.removeItem(STORAGE_NAME));

function startSession(key) {
  session = { key, needsKey: false, recent: [], models: [] };
  for (const id of ["signed-in", "sign-out"]) $(id).hidden = true;
  for (const id of ["caller", "live", "recent", "looked-up", "settings", "cancel-error"]) {
    $(id).replaceChildren();
  }
  $("show-key").checked = false;
  poll();
}

function askForKey(failure) {
  const isUnknown = failure.code === "invalid_api_key";
  const unknown = session.key ? "The server does not know this key. It may have been revoked." : "";
  $("key-error").textContent = isUnknown ? unknown : failure.message;
  if (session.key === rememberedKey()) forgetRememberedKey();
  Object.assign(session, { key: "", needsKey: true });
  for (const id of ["signed-in", "sign-out"]) $(id).hidden = true;
  $("caller").textContent = "";
  $("sign-in").hidden = false;
  $("key").focus();
  $("key").select();
}

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  if (!/^[!-~]+$/.test(key)) {
    $("key-error").textContent = "A key has no spaces or accents. Paste it again.";
    return;
  }
  $("key-error").textContent = "";
  forgetRememberedKey();
  startSession(key);
});

$("sign-out").addEventListener("click", () => {
  forgetRememberedKey();
  startSession("");
});

function closeSignIn() {
  if ($("remember").checked) withStorage((storage) => storage.setItem(STORAGE_NAME, session.key));
  $("sign-in").reset();
  $("sign-in").hidden = true;
}

// The server

/** Returns the tone, the title and the detail of the server's state. */
function describeServer(health, queue) {
  if (!health) {
    return ["bad", "Not reachable", "It may be restarting or stopped. This page keeps trying."];
  }
  const load = queue ? `${count(queue.running)} running, ${count(queue.waiting)} waiting. ` : "";
  switch (health.status) {
    case "loading":
      return ["warn", "Loading", `${load}The server is starting, or is loading a model.`];
    case "draining":
      return ["warn", "Stopping", `${load}It takes no new requests.`];
    case "failed":
      return ["bad", "Not serving", `${load}Its models have failed. Tell its operator.`];
  }
  const detail = health.status === "degraded" ? `${load}Some models have failed.` : load;
  if (!queue) return ["good", "Up", detail];
  if (queue.held) return ["warn", "Held", `${detail} The operator is holding your requests.`];
  if (queue.waiting) return ["warn", "Busy", detail];
  return queue.running ? ["active", "Working, with no queue", detail] : ["good", "Idle", detail];
}

function showServer(health, queue) {
  const [tone, title, detail] = describeServer(health, queue);
  $("server").dataset.tone = tone;
  setText($("server-state"), title);
  setText($("server-detail"), detail);
  if (health) $("mock").hidden = $("mock-note").hidden = health.source !== "mock";
}

// Requests

function describeLiveRequest(request) {
  const detail = [request.model, `waited ${duration(request.waited_s)}`];
  if (request.generated) detail.push(`${count(request.generated)} tokens`);
  if (request.index) detail.push(`answer ${request.index + 1}`);
  if (request.state === "prefill" || request.state === "decode") {
    const headline = request.state === "prefill" ? "Processing its prompt" : "Writing its answer";
    return { tone: "active", state: "running", headline, detail };
  }
  let headline = request.position ? `Number ${count(request.position)} in the queue` : "Queued";
  if (request.starts_in_s) {
    const verb = request.state === "paused" ? "resume" : "start";
    const [earliest, latest] = request.starts_in_s.map(duration);
    const range = earliest === latest ? "in about" : `in ${earliest} to`;
    headline += `, and should ${verb} ${request.starts_in_s[0] < 1 ? "within" : range} ${latest}`;
  }
  return { tone: "warn", state: request.state, headline: `${headline}.`, why: request.why, detail };
}

function showLiveRequests(queue) {
  const requests = [...queue.data].sort((a, b) => (a.position ?? 0) - (b.position ?? 0));
  const rows = requests.map((request) => {
    const name = `${request.id} ${request.index}`;
    return { name, id: request.id, isLive: true, ...describeLiveRequest(request) };
  });
  showRows($("live"), rows);
  const more = queue.total - rows.length;
  setText($("live-note"), more ? `And ${count(more)} more.` : rows.length ? "" : "You have none.");
}

const OUTCOMES = {
  completed: ["good", "completed"],
  cancelled: ["quiet", "cancelled"],
  unfinished: ["bad", "unfinished"],
  timed_out: ["bad", "timed out"],
  failed: ["bad", "failed"],
};

function describeRecentRequest(request) {
  const [tone, state] = OUTCOMES[request.outcome] ?? ["bad", "rejected"];
  const facts = [dateAndTime(request.arrived_at)];
  if (request.outcome === "completed") facts.push(`took ${duration(request.latency_s)}`);
  const detail = request.model ? [request.model] : [];
  if (request.output_tokens || request.outcome === "completed") {
    detail.push(`${count(request.prompt_tokens)} tokens in, ${count(request.output_tokens)} out`);
    if (request.estimated?.some((kind) => kind !== "cached")) detail.push("estimated");
  }
  const why = request.outcome === "completed" ? "" : request.why;
  return { name: request.id, id: request.id, tone, state, headline: facts.join(", "), why, detail };
}

/** Fetches the recent requests beside the poll, since the first lookup of a run can be slow. */
async function loadRecentRequests() {
  const current = session;
  if (current.isLoadingRecent) return;
  current.isLoadingRecent = true;
  let note;
  try {
    current.recent = (await api("/v1/requests")).data;
    note = current.recent.length ? "" : "None is on record for the last week.";
  } catch (error) {
    note = describeError(error);
  }
  current.isLoadingRecent = false;
  if (current !== session) return;
  setText($("recent-note"), note);
  showRecentRequests();
}

function showRecentRequests() {
  const shown = session.recent.slice(0, session.showsAll ? Infinity : RECENT_ROWS_AT_FIRST);
  showRows($("recent"), shown.map(describeRecentRequest));
  $("show-all").hidden = shown.length === session.recent.length;
}

$("show-all").addEventListener("click", () => {
  session.showsAll = true;
  showRecentRequests();
  $("recent").children[RECENT_ROWS_AT_FIRST]?.querySelector("summary").focus();
});

/** Updates a list in place, so that its open stories and the keyboard's focus stay as they are. */
function showRows(list, rows) {
  const focused = document.activeElement;
  const items = new Map([...list.children].map((item) => [item.dataset.name, item]));
  const names = new Set(rows.map((row) => row.name));
  for (const [name, item] of items) {
    // A story that is open is being read, so newer requests do not push it off the list.
    const isBeingRead = list === $("recent") && item.querySelector("details").open;
    if (!names.has(name) && !isBeingRead) item.remove();
  }
  rows.forEach((row, place) => {
    const item = items.get(row.name) ?? makeRow(row);
    const story = item.querySelector(".story");
    const isOutdated = row.isLive && performance.now() > Number(story.dataset.reloadAt);
    if (isOutdated && item.querySelector("details").open) loadStory(row.id, story);
    item.dataset.tone = row.tone;
    setText(item.querySelector(".state"), row.state);
    setText(item.querySelector(".headline"), row.headline);
    setText(item.querySelector(".why"), row.why ? sentence(row.why) : "");
    setText(item.querySelector(".detail"), row.detail.join(" · "));
    if (list.children[place] !== item) list.insertBefore(item, list.children[place] ?? null);
  });
  if (list.contains(focused)) focused.focus({ preventScroll: true });
}

function makeRow({ name, id, isLive }) {
  const item = $("request-row").content.firstElementChild.cloneNode(true);
  item.dataset.name = name;
  item.querySelector("details").addEventListener("toggle", ({ target }) => {
    if (target.open) loadStory(id, item.querySelector(".story"));
  });
  item.querySelector(".cancel").hidden = !isLive;
  item.querySelector(".cancel").addEventListener("click", () => cancel(id));
  return item;
}

async function cancel(id) {
  $("cancel-error").textContent = "";
  try {
    await api(`/v1/queue/${encodeURIComponent(id)}`, { method: "DELETE" });
  } catch (error) {
    const hasEnded = error.status === 404;
    if (!hasEnded) $("cancel-error").textContent = `It was not cancelled. ${describeError(error)}`;
  }
  poll();
}

async function loadStory(id, box) {
  const current = session;
  box.dataset.reloadAt = Infinity;
  if (!box.hasChildNodes()) box.append(element("p", "Looking it up…", "quiet"));
  let paragraphs;
  try {
    const request = await api(`/v1/requests/${encodeURIComponent(id)}`);
    paragraphs = request.story.map((text) => element("p", text));
    paragraphs.push(element("p", `${request.id}, of a ${request.source.toUpperCase()} run`, "quiet"));
  } catch (error) {
    paragraphs = [element("p", describeError(error), "error")];
  }
  box.dataset.reloadAt = performance.now() + SLOW_POLL_MS;
  if (current === session) box.replaceChildren(...paragraphs);
}

$("look-up").addEventListener("submit", (event) => {
  event.preventDefault();
  // Only an id's digits are sent, so that a key that is pasted here by mistake is in no URL.
  const [digits] = $("request-id").value.match(/(?<![0-9a-z])[0-9a-f]{24}/i) ?? ["unknown"];
  $("looked-up").replaceChildren();
  loadStory(digits, $("looked-up"));
});

// Use and limits

function showCaller(me) {
  if (!$("sign-in").hidden) closeSignIn();
  $("signed-in").hidden = false;
  $("sign-out").hidden = $("show-key-label").hidden = !session.key;
  setText($("caller"), session.key ? me.tenant : "This server has no keys");
  $("budgets").replaceChildren(
    makeBudget("Today", me.use.tokens_today, me.budgets.tokens_per_day),
    makeBudget("This month", me.use.tokens_this_month, me.budgets.tokens_per_month),
  );

  const { requests_per_minute: requests, tokens_per_minute: tokens, concurrency } = me.limits;
  const limits = [
    requests && `${count(requests)} requests a minute`,
    tokens && `${count(tokens)} tokens a minute`,
    concurrency && `${count(concurrency)} at once`,
  ];
  const facts = {
    "Rate limits": limits.filter(Boolean).join(", ") || "none",
    Class: me.class,
    Models: me.models?.join(", "),
    "Key expires": me.expires && dateAndTime(me.expires, { year: "numeric" }),
  };
  const shown = Object.entries(facts).filter(([, value]) => value);
  $("limits").replaceChildren(
    ...shown.flatMap(([name, value]) => [element("dt", name), element("dd", value)]),
  );

  session.models = me.available_models;
  showSettings();
}

function makeBudget(period, used, budget) {
  const box = $("budget").content.firstElementChild.cloneNode(true);
  const bar = box.querySelector("progress");
  box.querySelector(".period").textContent = period;
  box.querySelector(".used").textContent = count(used);
  box.querySelector(".limit").textContent = budget ? `of ${count(budget.limit)} tokens` : "tokens";
  box.querySelector(".resets").textContent = "No budget";
  bar.hidden = !budget;
  if (budget) {
    const left = budget.remaining ? `${count(budget.remaining)} left` : "Used up";
    box.querySelector(".resets").textContent = `${left}. Resets ${dateAndTime(budget.resets_at)}`;
    box.dataset.tone = !budget.remaining ? "bad" : used > 0.8 * budget.limit ? "warn" : "active";
    Object.assign(bar, { max: budget.limit, value: used, ariaLabel: period });
  }
  return box;
}

// Clients' settings

function modelsFor(client) {
  return session.models.filter((model) => model.kind === (client.kind ?? "generates"));
}

/** Returns the chosen client's settings, with `key` in them. */
function settingsText(key) {
  const client = CLIENTS.find(({ name }) => name === $("client").value);
  const model = session.models.find(({ id }) => id === $("model").value);
  if (!client) return "No model is available to you just now.";
  const isKeyless = !session.key;
  const server = { url: BASE_URL, key: isKeyless ? "none" : key, isKeyless };
  // Some upstreams do not tell their context, and a small value is the safer one for an agent.
  return client.settings({ ...server, model: model.id, context: model.context_length ?? 16384 });
}

function showSettings() {
  const clients = CLIENTS.filter((client) => modelsFor(client).length);
  setOptions($("client"), clients.map(({ name }) => name));
  const client = clients.find(({ name }) => name === $("client").value);
  setOptions($("model"), client ? modelsFor(client).map(({ id }) => id) : []);
  setText($("settings-where"), client?.where ?? "");
  const trust = location.protocol === "https:" && client?.trust;
  setText($("settings-trust"), trust ? `If the certificate is from a private CA, set ${trust}.` : "");
  setText($("settings"), settingsText($("show-key").checked ? session.key : "YOUR_KEY"));
}

function setOptions(select, names) {
  const chosen = select.value;
  if (names.join("\n") === [...select.options].map(({ value }) => value).join("\n")) return;
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

for (const id of ["client", "model", "show-key"]) {
  $(id).addEventListener("change", () => {
    $("copied").textContent = "";
    showSettings();
  });
}

// `navigator.clipboard` does not exist on plain HTTP, so this uses the older way to copy.
$("copy").addEventListener("click", () => {
  const fillClipboard = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", settingsText(session.key));
  };
  document.addEventListener("copy", fillClipboard);
  getSelection().selectAllChildren($("settings"));
  const isCopied = document.execCommand("copy");
  getSelection().removeAllRanges();
  document.removeEventListener("copy", fillClipboard);
  const done = session.key ? "Copied, with your key." : "Copied.";
  $("copied").textContent = isCopied ? done : "The browser refused. Select the text and copy it.";
});

// Text

function element(tag, textContent, className = "") {
  return Object.assign(document.createElement(tag), { textContent, className });
}

/** Sets an element's text only if it differs, since that ends a selection and is read aloud. */
function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

function sentence(clause) {
  return `${clause[0].toUpperCase()}${clause.slice(1)}.`;
}

function duration(seconds) {
  if (seconds < 9.95) return `${Number(seconds.toFixed(seconds < 0.1 ? 2 : 1))}s`;
  if (seconds < 120) return `${Math.round(seconds)}s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)}m` : `${(seconds / 3600).toFixed(1)}h`;
}

function dateAndTime(iso, more = {}) {
  const parts = { month: "short", day: "numeric", hour: "numeric", minute: "2-digit", ...more };
  return new Date(iso).toLocaleString(undefined, parts);
}

// Starting

if (KEY_IN_PATH) history.replaceState(null, "", `${BASE_URL}/`);
document.addEventListener("visibilitychange", poll);
startSession(KEY_IN_PATH ?? rememberedKey() ?? "");
