import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import globals from "globals";
import ts from "typescript-eslint";

export default defineConfig(
  js.configs.recommended,
  { languageOptions: { globals: { AbortSignal: "readonly", fetch: "readonly" } } },
  { ignores: ["page/vendor/"] },
  { files: ["page/*.js"], languageOptions: { globals: { ...globals.browser, uPlot: "readonly" } } },
  {
    files: ["**/*.ts"],
    extends: [ts.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
  },
);
