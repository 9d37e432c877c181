// Draws a guest's plotly figure, in a frame that has no origin and may fetch nothing.

// Even so, it is given no address to try: neither a picture's nor a link's.
function withoutAddresses(key, value) {
  if (typeof value !== "string") return value;
  return key === "source" && !value.startsWith("data:image/") ? undefined : value.replace(/<\s*a\b[^>]*>?|<\/a>/gi, "");
}

onmessage = async ({ data: given, source }) => {
  if (source !== parent) return;
  const { data, layout, frames } = JSON.parse(JSON.stringify(given), withoutAddresses);
  const config = { responsive: true, displaylogo: false, modeBarButtonsToRemove: ["toImage", "sendChartToCloud"] };
  const figure = document.getElementById("figure");
  try {
    await Plotly.newPlot(figure, { data, frames, config, layout: { ...layout, width: undefined, height: undefined } });
  } catch (error) {
    figure.textContent = `This figure cannot be drawn: ${error.message}`;
  }
};
