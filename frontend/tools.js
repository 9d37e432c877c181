// The dialogs that make a kernel, or do something to one. Each has its kernel's name in its title.

import * as api from "./api.js";
import { Dialog, choice, confirmed, field, table } from "./dialog.js";
import { element, quiet } from "./dom.js";
import { ago, bytes, labelsOf, size } from "./words.js";

const labelsField = (value = "") =>
  field("Labels, one KEY=VALUE on each line", "labels", { value, rows: 2 }, "textarea");

function labelsIn(form) {
  const lines = form
    .get("labels")
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
  const odd = lines.find((line) => line.indexOf("=") < 1);
  if (odd) throw new Error(`The label "${odd}" needs a key, an = and a value.`);
  return Object.fromEntries(lines.map((line) => line.split(/=(.*)/, 2).map((part) => part.trim())));
}

export async function createWithOptions(caller, onMade) {
  const [specs, states, all] = await Promise.all([
    api.get("kernelspecs"),
    api.get("states", { usable: true }),
    api.get("datasets"),
  ]);
  const datasets = new Set(all.filter(({ owner, shared }) => shared || owner === caller.owner).map(({ name }) => name));
  const images = new Set([specs.default, ...Object.keys(caller.sizes).filter((name) => name !== "python3")]);
  const start = choice("Start from", "start", [
    ...Array.from(images, (name) => [name, `The image ${name.replace(/^warmcell-?/, "") || "default"}`]),
    ...states.map(({ name }) => [`state-${name}`, `The saved state ${name}`]),
  ]);
  const sizes = choice("Size", "size", []);
  start.onchange = () => {
    const offered = caller.sizes[start.lastChild.value] ?? [
      states.find(({ name }) => `state-${name}` === start.lastChild.value).size,
    ];
    sizes.lastChild.replaceChildren(...offered.map((one) => new Option(size(one), JSON.stringify(one))));
  };
  start.onchange();
  const boxes = Array.from(datasets, (name) =>
    element("label", { className: "row" }, element("input", { type: "checkbox", name: "dataset", value: name }), name),
  );
  const data = datasets.size && element("fieldset", {}, element("legend", {}, "Datasets, read-only in /data"), boxes);
  new Dialog("A new kernel", field("Name", "alias", { maxLength: 256 }), start, sizes, data, labelsField())
    .submit("Start it", async (form) => {
      const wanted = {
        name: form.get("start"),
        alias: form.get("alias").trim() || null,
        datasets: form.getAll("dataset"),
      };
      const answer = await api.request(
        "POST",
        ["kernels"],
        JSON.stringify({ ...wanted, labels: labelsIn(form), ...JSON.parse(form.get("size")) }),
      );
      if (answer.status !== 201)
        throw new Error(`You already have a kernel named ${wanted.alias}. Choose another name.`);
      onMade(await answer.json());
    })
    .open();
}

export function rename(kernel, name) {
  const shown = labelsOf(kernel);
  const alias = field("Name", "alias", { value: kernel.warmcell.alias ?? "", maxLength: 256 });
  return new Dialog(`Name ${name}`, alias, labelsField(shown.map((pair) => pair.join("=")).join("\n")))
    .submit("Save", async (form) => {
      const now = Object.entries((await api.get("kernels", kernel.id)).warmcell.labels);
      const unseen = Object.fromEntries(now.filter(([key]) => !shown.some(([other]) => other === key)));
      await api.send("PATCH", ["kernels", kernel.id], {
        alias: form.get("alias").trim() || null,
        labels: { ...unseen, ...labelsIn(form) },
      });
    })
    .open().closed;
}

export async function checkpoints(id, name) {
  const [route, list] = [["kernels", id, "checkpoints"], element("div", { role: "status" })];
  let names = [];

  const rowOf = (checkpoint) => {
    const rollBack = async () => {
      const loss = "Its variables and files go back to what they were then. All that came later is lost.";
      if (!(await confirmed(`Roll ${name} back to ${checkpoint.name}?`, loss, "Roll back"))) return;
      await api.post([...route, checkpoint.name, "rollback"]);
      dialog.close();
    };
    const remove = async () => {
      if (!(await confirmed(`Delete the checkpoint ${checkpoint.name}?`, "This cannot be undone.", "Delete it")))
        return;
      await api.request("DELETE", [...route, checkpoint.name]).then(load);
      dialog.form.elements.name.focus();
    };
    const buttons = [
      dialog.button({ className: "plain" }, "Roll back", rollBack),
      dialog.button({ className: "plain danger" }, "Delete", remove),
    ];
    return [checkpoint.name, ago(checkpoint.created_at), bytes(checkpoint.stored_bytes), element("span", {}, buttons)];
  };

  async function load() {
    const found = await api.get(...route);
    names = found.map((checkpoint) => checkpoint.name);
    const none = quiet("It has none yet. A checkpoint keeps its variables and files, for you to go back to.");
    list.replaceChildren(found.length ? table(["Name", "Made", "Size", ""], found.map(rowOf)) : none);
  }

  async function save(form) {
    const wanted = form.get("name").trim();
    if (
      names.includes(wanted) &&
      !(await confirmed(`Replace the checkpoint ${wanted}?`, "The old one is lost.", "Replace it"))
    )
      return;
    await api.post(route, { name: wanted }).then(load);
    dialog.form.reset();
  }

  const dialog = new Dialog(
    `Checkpoints of ${name}`,
    list,
    field("A new checkpoint's name", "name", { required: true, autofocus: true }),
  );
  await load();
  await dialog.submit("Save a checkpoint", save, { closes: false }).open().closed;
}

// A dialog with one field, which stays open to show what came of it.
function asking(title, explanation, input, verb, action) {
  const outcome = element("div", { className: "outcome", role: "status" });
  const act = async (form) => {
    outcome.replaceChildren();
    outcome.replaceChildren(...(await action(form)).map((line) => element("p", {}, line)));
  };
  return new Dialog(title, quiet(explanation), input, outcome).submit(verb, act, { closes: false }).open().closed;
}

export function saveState({ id, warmcell: { owner } }, name) {
  const explanation =
    "New kernels can start from a saved state, with all the variables and files that this one has now.";
  return asking(
    `Save ${name} as a state`,
    explanation,
    field("The state's name", "name", { required: true }),
    "Save it",
    async (form) => {
      const wanted = form.get("name").trim();
      const isTaken = (await api.get("states")).some((state) => state.name === wanted && state.owner === owner);
      if (
        isTaken &&
        !(await confirmed(`Replace the state ${wanted}?`, "Kernels that began from it go on.", "Replace it"))
      )
        return [];
      const state = await api.post(["kernels", id, "save"], { name: wanted });
      return [`Saved ${state.name}, which takes ${bytes(state.stored_bytes)}.`, ...state.warnings];
    },
  );
}

export function install(id, name) {
  const input = field("Python packages", "packages", { required: true, placeholder: "scikit-image docopt==0.6.2" });
  return asking(
    `Install in ${name}`,
    "The gateway fetches them. The kernel keeps its variables.",
    input,
    "Install them",
    async (form) => {
      const packages = form
        .get("packages")
        .trim()
        .replace(/\s*([<>=!~]=|[<>])\s*/g, "$1")
        .split(/,?\s+/);
      const { installed, needs_restart: stale } = await api.post(["kernels", id, "packages"], { packages });
      const added = Object.entries(installed).map((pair) => pair.join(" "));
      const warnings = stale.map((one) => `The kernel had already imported ${one}. Restart it to use the new version.`);
      return [added.length ? `Installed ${added.join(", ")}.` : "The kernel has all of these already.", ...warnings];
    },
  );
}

export function preview(id, name) {
  const input = field("Port", "port", { type: "number", min: 1, max: 65535, value: 8000, required: true });
  const explanation = "A link to a server that runs in the kernel. Anyone who has the link can use it.";
  return asking(`Preview a port of ${name}`, explanation, input, "Make a link", async (form) => {
    const { url, expires_at: end } = await api.post(["kernels", id, "ports", form.get("port"), "previews"]);
    return [
      element("a", { href: url, target: "_blank", rel: "noopener noreferrer" }, url),
      `It ends at ${new Date(end).toLocaleTimeString()}.`,
    ];
  });
}
