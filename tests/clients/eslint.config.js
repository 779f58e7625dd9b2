// Lints all JavaScript in the repository. Run it from the root, which the patterns are relative to.
import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["target/", "**/node_modules/"] },
  js.configs.recommended,
  // Test scripts need the browser globals too, for the functions that they pass to `page.evaluate`.
  { languageOptions: { globals: globals.browser } },
  { files: ["tests/**", "scripts/**"], languageOptions: { globals: globals.node } },
];
