// The bearer token: asking for it, and keeping it for this tab.

const KEY = `opserve token ${location.pathname}`;
const dialog = document.getElementById("token-dialog");
const forget = document.getElementById("forget-token");
let answer = null;

// The server takes any text as a token, but no browser sends a control character in a header.
dialog.querySelector("input").addEventListener("input", ({ target }) => {
  const message = "A browser cannot send this token, as it has a control character; give the server another.";
  target.setCustomValidity(/\p{Cc}/u.test(target.value.trim()) ? message : "");
});

export const storedToken = () => sessionStorage.getItem(KEY);

export function storeToken(token) {
  sessionStorage.setItem(KEY, token);
  forget.hidden = false;
}

/** Resolves to the token that was typed, or to null. Calls that are refused together share one question. */
export function askForToken(reason) {
  answer ??= new Promise((resolve) => {
    const input = dialog.querySelector("input");
    document.getElementById("token-reason").textContent = reason;
    dialog.returnValue = "";
    dialog.onclose = () => {
      resolve(dialog.returnValue ? input.value.trim() : null);
      input.value = "";
      answer = null;
    };
    dialog.showModal();
  });
  return answer;
}

forget.hidden = !storedToken();
forget.addEventListener("click", () => {
  sessionStorage.removeItem(KEY);
  location.reload();
});
