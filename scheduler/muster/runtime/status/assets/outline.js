// The chosen gang's later stages and sub-groups, in the words of `muster explain`.

import { byId, fill, h } from "./dom.js";

export function showOutline({ stages = [], subgroups = [] }) {
  fill(
    byId("outline"),
    section("Later stages", stages.map((text) => [0, text])),
    section("Sub-groups", subgroups),
  );
}

function section(title, lines) {
  const items = lines.map(([depth, text]) => h("li.message", { "--depth": depth }, text));
  return lines.length > 0 && [h("h3", {}, title), h("ol", {}, items)];
}
