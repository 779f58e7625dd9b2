// Outline icons. Each is one SVG path in a 24 × 24 view box.
import { createSvgElement } from "../lib/dom.js";

const ICON_PATHS = {
  activity: "M3 12h4l3-7 4 14 3-7h4",
  ban: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18M5.7 5.7l12.6 12.6",
  barChart: "M4 20h16M7 16v-5m5 5V5m5 11V9",
  check: "m5 12.5 4.5 4.5L19 7.5",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  download: "M12 4v11m-4.5-4.5L12 15l4.5-4.5M5 20h14",
  inbox: "M3 13l3-8h12l3 8v6H3zm0 0h5l1.5 3h5l1.5-3h5",
  info: "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18m0 8v5m0-8v.01",
  key: "M8 11.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9m3.3 1.2L20 4m-3.5 3.5 3 3",
  plus: "M12 5v14M5 12h14",
  refresh: "M19.5 14a7.8 7.8 0 1 1-1.7-7.2L20 9m0-5v5h-5",
  search: "M11 4a7 7 0 1 0 0 14 7 7 0 0 0 0-14m5 12 4.5 4.5",
  server: "M4 4h16v6.5H4zm0 9.5h16V20H4zm3.5-6.2v.01m0 9.4v.01",
  signOut: "M10 4H5v16h5m0-8h10m-4-4 4 4-4 4",
  sliders: "M4 7h9m4 0h3M4 17h3m4 0h9M15 5a2 2 0 1 0 0 4 2 2 0 0 0 0-4M9 15a2 2 0 1 0 0 4 2 2 0 0 0 0-4",
  theme: "M20 14.5A8.5 8.5 0 0 1 9.5 4 8.5 8.5 0 1 0 20 14.5",
  upload: "M12 15V4M7.5 8.5 12 4l4.5 4.5M5 20h14",
  warning: "M12 4 2.5 20h19zm0 6v4m0 3v.01",
};

/** @typedef {keyof typeof ICON_PATHS} IconName */

/** @param {IconName} name */
export function renderIcon(name) {
  return createSvgElement(
    "svg",
    { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" },
    createSvgElement("path", { d: ICON_PATHS[name] }),
  );
}
