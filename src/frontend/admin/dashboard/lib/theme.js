// The light or dark theme. It follows the system preference unless `localStorage` holds an override.

const THEME_STORAGE_KEY = "tollgate.theme";

export function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem(THEME_STORAGE_KEY) ?? "system";
}

export function toggleTheme() {
  const nonSystemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
  if (localStorage.getItem(THEME_STORAGE_KEY) === nonSystemTheme) localStorage.removeItem(THEME_STORAGE_KEY);
  else localStorage.setItem(THEME_STORAGE_KEY, nonSystemTheme);
  applyTheme();
}
