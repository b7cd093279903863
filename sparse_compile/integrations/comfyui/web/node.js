// What the frontend leaves to us on Sparse Compile Attention: its status, and advanced inputs on the classic canvas.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const TYPE = "SparseCompileAttention";
const EARLIER = "An earlier run:\n";
const LINE_HEIGHT = 16;
const LETTER_WIDTH = 6;
const MARGINS = 56;

const ourNodes = () =>
  [app.graph, ...(app.graph.subgraphs?.values() ?? [])].flatMap((graph) => graph.findNodesByType(TYPE));
const statusOf = (node) => node.widgets?.find((widget) => widget.name === "$$node-text-preview");

// The frontend gives a status two lines, however long it is, and breaks them inside words.
function fitStatus(node) {
  const status = statusOf(node);
  if (!status) return;
  const columns = Math.floor((node.size[0] - MARGINS) / LETTER_WIDTH);
  status.value = status.value.replace(new RegExp(`(?=.{${columns + 1}})(.{1,${columns}}) `, "g"), "$1\n");
  status.options.getMinHeight = () => LINE_HEIGHT * (status.value.split("\n").length + 2);
  node.expandToFitContent();
}

app.registerExtension({
  name: "sparse-compile.node",

  setup() {
    api.addEventListener("progress_text", () => setTimeout(() => ourNodes().forEach(fitStatus)));
    // The server writes a status only when a sampler uses the node. Until then, the text there is old.
    api.addEventListener("execution_start", () => {
      for (const status of ourNodes().map(statusOf)) {
        if (status?.value && !status.value.startsWith(EARLIER)) status.value = EARLIER + status.value;
      }
    });
  },

  nodeCreated(node) {
    if (node.comfyClass !== TYPE) return;
    for (const widget of node.widgets) widget.advanced = widget.options.advanced;
    node.getLayoutWidgets = () => node.widgets.filter((widget) => node.isWidgetVisible(widget)); // or they leave a gap
    const toggle = () => {
      node.toggleAdvanced();
      node.setSize([node.size[0], node.computeSize()[1]]);
    };
    const options = { serialize: false, canvasOnly: true };
    node.addWidget("button", "Advanced inputs", null, toggle, options).serialize = false;
    node.setSize([300, node.computeSize()[1]]);
  },

  // A saved value that is not the default stays in view.
  loadedGraphNode(node) {
    if (node.comfyClass !== TYPE || node.showAdvanced) return;
    const inputs = node.constructor.nodeData.input.optional;
    const isLinked = (name) => node.inputs.some((input) => input.name === name && input.link != null);
    const isSet = ({ name, value }) => name in inputs && (value !== inputs[name][1].default || isLinked(name));
    if (node.widgets.some(isSet)) node.toggleAdvanced();
  },
});
