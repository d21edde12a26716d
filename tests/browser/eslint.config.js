// The packages are in the tools' folder, where a plain import would not look.

import { createRequire } from "node:module";

const require = createRequire(`${process.env.PORTHOLE_TEST_TOOLS}/`);
const globals = require("globals");

export default [
  require("@eslint/js").configs.recommended,
  {
    languageOptions: { globals: globals.browser },
    rules: { eqeqeq: "error", "no-shadow": "error", "no-var": "error", "prefer-const": "error" },
  },
  {
    // Test files run in Node.js, but also contain functions that run in the browser.
    ignores: ["control/dashboard/*"],
    languageOptions: { globals: globals.node },
  },
];
