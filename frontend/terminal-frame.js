// A terminal's screen, in a frame that has no origin, since a guest writes its escape sequences.

onmessage = ({ source, ports: [port] }) => {
  if (source !== parent) return;
  const terminal = new Terminal({
    fontFamily: 'ui-monospace, "SF Mono", Menlo, Consolas, "DejaVu Sans Mono", monospace',
    fontSize: 13,
    scrollback: 5000,
    theme: { background: "#171412", foreground: "#efe8e0" },
    linkHandler: { activate() {} },
  });
  const fit = new FitAddon.FitAddon();
  const tellSize = () => port.postMessage({ size: { columns: terminal.cols, rows: terminal.rows } });
  terminal.loadAddon(fit);
  terminal.open(document.getElementById("screen"));
  fit.fit();
  tellSize();
  onresize = () => fit.fit();
  onfocus = () => terminal.focus();
  terminal.onResize(tellSize);
  terminal.onData((input) => port.postMessage({ input }));
  // A shell wants Tab and Esc for itself.
  terminal.attachCustomKeyEventHandler((event) => !(event.key === "Tab" && event.shiftKey));
  port.onmessage = ({ data }) => terminal.write(data, () => port.postMessage({ isDrawn: true }));
  terminal.focus();
};
