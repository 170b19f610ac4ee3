// Form fields for any scenario's parameters, generated from their JSON schema.

import { createElement, setOptions } from "./dom.js";

/**
 * Replace the parameter fields of `form` with an empty one for each property of `schema`.
 * @param {HTMLFormElement} form
 * @param {{properties: object}} schema A scenario's `params_schema`.
 */
export function renderParameterFields(form, schema) {
  const fields = Object.entries(schema.properties).map(([name, property]) => {
    const defaultText = typeof property.default === "string" ? property.default : JSON.stringify(property.default);
    const choices = property.enum ?? (property.type === "boolean" ? ["true", "false"] : null);
    const field = choices ? createElement("select") : createElement("input", { placeholder: defaultText ?? "" });
    if (choices) setOptions(field, [["", `${defaultText} (default)`], ...choices.map(String)]);
    field.dataset.parameter = name;
    return createElement("label", { title: property.description ?? "" }, name, field);
  });
  form.querySelector(".parameters").replaceChildren(...fields);
}

/**
 * Return the values of the non-empty parameter fields of `form`, by name.
 * @param {HTMLFormElement} form
 */
export function readParameters(form) {
  const filledFields = [...form.querySelectorAll("[data-parameter]")].filter((field) => field.value);
  return Object.fromEntries(filledFields.map((field) => [field.dataset.parameter, parseValue(field.value)]));
}

/**
 * Write `values` to the parameter fields of `form`: the inverse of `readParameters`.
 * @param {HTMLFormElement} form
 * @param {Record<string, unknown>} values
 * @throws {Error} If the form has no field, or no option, for one of `values`.
 */
export function writeParameters(form, values) {
  const fields = [...form.querySelectorAll("[data-parameter]")];
  for (const [name, value] of Object.entries(values)) {
    const field = fields.find(({ dataset }) => dataset.parameter === name);
    if (!field) throw new Error(`params: the scenario has no parameter '${name}'.`);
    const text = value !== "" && parseValue(value) === value ? String(value) : JSON.stringify(value);
    field.value = text;
    if (field.value !== text) throw new Error(`params: '${text}' is not a valid value of ${name}.`);
  }
}

/**
 * Return `text` parsed as JSON, or unchanged if it is not valid JSON.
 * @param {string} text
 */
export function parseValue(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}
