// Refreshes the page's live regions, posts its forms to the HTTP API, and shows a chart's values.
// Text from the server is only ever assigned to `textContent`.

const REFRESH_INTERVAL_MS = 3000;
const REFRESH_TIMEOUT_MS = 15000;
const TOAST_DURATION_MS = 8000;

const pauseButton = document.getElementById("pause");
const refreshError = document.getElementById("refresh-error");
const toast = document.getElementById("toast");
const tooltip = Object.assign(document.createElement("div"), { className: "tooltip", hidden: true });
document.body.append(tooltip);

let updatedAt = Date.now();
let refreshCount = 0;
let refreshTimer;
let toastTimer;

function formatTime(unixTimeMs) {
  return new Date(unixTimeMs).toISOString().slice(0, 19).replace("T", " ");
}

/** Returns the response if it is a success, and otherwise throws the server's message. */
async function sendRequest(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("the server does not respond");
  });
  if (response.status === 401) {
    location.reload(); // The server redirects to the login page, and back afterwards.
  }
  if (!response.ok) {
    const body = await response.json().catch(() => ({}));
    throw new Error(body.error ?? `the server answered with status ${response.status}`);
  }
  return response;
}

/** Makes `node` equal to `source` in place, which keeps the focus and the text selection. */
function patchNode(node, source) {
  if (node.isEqualNode(source)) return;
  if (node.nodeType !== Node.ELEMENT_NODE || node.nodeName !== source.nodeName) {
    node.replaceWith(source);
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!source.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of source.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  const children = [...node.childNodes];
  const sourceChildren = [...source.childNodes];
  sourceChildren.forEach((child, index) =>
    children[index] ? patchNode(children[index], child) : node.append(child),
  );
  children.slice(sourceChildren.length).forEach((child) => child.remove());
}

async function refreshPage() {
  clearTimeout(refreshTimer);
  const refreshNumber = ++refreshCount;
  let html;
  let failure;
  try {
    const signal = AbortSignal.timeout(REFRESH_TIMEOUT_MS);
    html = await (await sendRequest(location.href, { signal })).text();
  } catch (error) {
    failure = error;
  }
  if (refreshNumber !== refreshCount) return; // A later refresh has started.
  if (failure) {
    refreshError.lastElementChild.textContent =
      `This page is from ${formatTime(updatedAt)} UTC, and cannot be updated: ${failure.message}`;
  } else {
    const page = new DOMParser().parseFromString(html, "text/html");
    for (const region of document.querySelectorAll("[data-live]")) {
      patchNode(region, page.getElementById(region.id) ?? region);
    }
    document.title = page.title;
    updatedAt = Date.now();
  }
  refreshError.hidden = !failure;
  scheduleRefresh();
}

function scheduleRefresh() {
  clearTimeout(refreshTimer);
  if (pauseButton?.ariaPressed === "false") {
    refreshTimer = setTimeout(refreshPage, REFRESH_INTERVAL_MS);
  }
}

function togglePause() {
  const isPaused = pauseButton.ariaPressed === "false";
  pauseButton.ariaPressed = String(isPaused);
  pauseButton.textContent = isPaused ? "Paused: resume" : "Pause";
  refreshPage();
}

function showToast(message) {
  toast.textContent = message;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.textContent = ""), TOAST_DURATION_MS);
}

function openDialog({ dialog: id, subject, fields }) {
  const dialog = document.getElementById(id);
  const form = dialog.querySelector("form");
  form.reset();
  form.querySelector(".subject").textContent = subject;
  form.querySelector(".form-error").textContent = "";
  for (const [name, value] of Object.entries(JSON.parse(fields))) {
    form.elements[name].value = value;
  }
  dialog.showModal();
}

/** Returns the JSON body for `form`. A field that is empty, unchecked or not shown is omitted. */
function buildRequestBody(form) {
  const body = {};
  for (const field of form.querySelectorAll("input, select")) {
    const { name, value, type, dataset } = field;
    const isUnchecked = ["checkbox", "radio"].includes(type) && !field.checked;
    if (!value || isUnchecked || (type !== "hidden" && !field.offsetParent)) continue;
    if (dataset.type === "fields") Object.assign(body, JSON.parse(value));
    else if (dataset.type === "json") body[name] = JSON.parse(value);
    else if (dataset.type === "list") body[name] = [value];
    else body[name] = type === "datetime-local" ? new Date(`${value}Z`).toISOString() : value;
  }
  return body;
}

async function submitForm(form) {
  const errorElement = form.querySelector(".form-error");
  const submitButton = form.querySelector("button:not([type])");
  submitButton.disabled = true;
  try {
    const response = await sendRequest(form.dataset.endpoint, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify(buildRequestBody(form)),
    });
    showToast((await response.json()).summary);
    errorElement?.replaceChildren();
    form.closest("dialog")?.close();
    refreshPage();
  } catch (error) {
    // A dialog may have been dismissed while its request was pending.
    if (errorElement && form.offsetParent) errorElement.textContent = `Failed: ${error.message}`;
    else showToast(`Failed: ${error.message}`);
  } finally {
    submitButton.disabled = false;
  }
}

function showReadout({ target, clientX }) {
  const plot = target.closest?.("[data-readouts]");
  const readouts = plot ? JSON.parse(plot.dataset.readouts) : [];
  tooltip.hidden = !readouts.length;
  if (tooltip.hidden) return;
  const { left, top, width } = plot.getBoundingClientRect();
  const getDistance = ([x]) => Math.abs(left + (x * width) / 100 - clientX);
  const [x, time, text] = readouts.reduce((a, b) => (getDistance(a) <= getDistance(b) ? a : b));
  tooltip.textContent = `${formatTime(time * 1000)}\n${text}`;
  const maxLeft = document.documentElement.clientWidth - tooltip.offsetWidth;
  const tooltipLeft = Math.min(left + (x * width) / 100 - tooltip.offsetWidth / 2, maxLeft);
  tooltip.style.left = `${Math.max(tooltipLeft, 0)}px`;
  tooltip.style.top = `${scrollY + top - tooltip.offsetHeight}px`;
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (!button) return;
  if (button === pauseButton) togglePause();
  else if (button.dataset.dialog) openDialog(button.dataset);
  else if ("cancel" in button.dataset) button.closest("dialog").close();
});
document.addEventListener("submit", (event) => {
  if (!event.target.dataset.endpoint) return;
  event.preventDefault();
  submitForm(event.target);
});
document.addEventListener("pointermove", showReadout);
document.addEventListener("pointerdown", showReadout);
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && pauseButton?.ariaPressed === "false") refreshPage();
});
scheduleRefresh();
