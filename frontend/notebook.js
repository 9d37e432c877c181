// A pad as a Jupyter notebook, in nbformat 4.5.

import { WIDGET } from "./outputs.js";
import { textOf } from "./screen.js";

function outputOf({ type, name, screen, ename, evalue, traceback, data }, cell) {
  if (type === "stream") return { output_type: type, name, text: textOf(screen) };
  if (type === "error") return { output_type: type, ename, evalue, traceback };
  // A widget's state is not in the notebook, and nbformat takes only text for a form that is not JSON.
  const forms = Object.entries(data).filter(
    ([kind, form]) => kind !== WIDGET && (/json$/.test(kind) || typeof form === "string"),
  );
  const counted = type === "execute_result" ? { execution_count: cell.count ?? null } : {};
  return { output_type: type, data: Object.fromEntries(forms), metadata: {}, ...counted };
}

function cellOf(cell) {
  const outputs = cell.outputs.map((output) => outputOf(output, cell));
  if (cell.cut) outputs.push({ output_type: "stream", name: "stderr", text: `[${cell.cut} outputs were cut]\n` });
  return {
    cell_type: "code",
    id: cell.id,
    metadata: {},
    execution_count: cell.count ?? null,
    source: cell.code,
    outputs,
  };
}

export function notebookOf(pad, kernelspec = "warmcell") {
  const draft = pad.draft.trim() ? [{ id: "draft", code: pad.draft, outputs: [] }] : [];
  const metadata = {
    kernelspec: { name: kernelspec, display_name: "Python (warmcell)", language: "python" },
    language_info: { name: "python" },
  };
  const notebook = { cells: [...pad.cells, ...draft].map(cellOf), metadata, nbformat: 4, nbformat_minor: 5 };
  return new Blob([JSON.stringify(notebook, null, 1)], { type: "application/x-ipynb+json" });
}
