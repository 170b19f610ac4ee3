// Buttons and forms whose action runs once for a double click, or for Enter pressed twice or held.

import { createElement } from "./dom.js";
import { reportErrors } from "./errors.js";

// A fast server responds between two key presses, so the lock must last longer than the request.
const COOLDOWN_MS = 1000;

// The second click may hit another button, such as Resume where Cancel was.
const isRepeatedClick = (event) => event.detail > 1;

function ignoreKeyRepeat(event) {
  if (event.repeat && event.key === "Enter") event.preventDefault();
}

/**
 * Return a handler that runs `action`. It locks `buttons` meanwhile and, after a success,
 * for `COOLDOWN_MS` or until `container` is edited.
 */
function guardAction(container, buttons, action) {
  let [isLocked, cooldownTimer] = [false, null];
  const setLocked = (locked) => {
    clearTimeout(cooldownTimer);
    [isLocked, cooldownTimer] = [locked, null];
    for (const button of buttons) button.ariaDisabled = locked || null; // `disabled` would remove the focus.
  };
  container.addEventListener("input", () => cooldownTimer && setLocked(false));
  container.addEventListener("keydown", ignoreKeyRepeat);
  const runAction = reportErrors(async (event) => {
    setLocked(true);
    try {
      await action(event);
    } catch (error) {
      setLocked(false);
      throw error;
    }
    cooldownTimer = setTimeout(setLocked, COOLDOWN_MS, false);
  });
  return (event) => {
    event.preventDefault();
    if (!isLocked && !isRepeatedClick(event)) runAction(event);
  };
}

/**
 * Return a button, labelled `text`, that runs `action` and ignores repeated activation.
 * @param {string} text
 * @param {(event: MouseEvent) => unknown} action Its errors are shown in the banner.
 */
export function createButton(text, action) {
  const button = createElement("button", { type: "button" }, text);
  button.onclick = guardAction(button, [button], action);
  return button;
}

/**
 * Run `action` when `form` is submitted, and ignore repeated submission.
 * @param {HTMLFormElement} form
 * @param {(event: SubmitEvent) => unknown} action Its errors are shown in the banner.
 */
export function handleSubmit(form, action) {
  const buttons = form.querySelectorAll("button");
  for (const button of buttons) button.onclick = (event) => !isRepeatedClick(event);
  form.onsubmit = guardAction(form, buttons, action);
}
