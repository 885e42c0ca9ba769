// The admin API. The session is a cookie that scripts cannot read; changes also carry the CSRF token.

/** Who is signed in. */
export const session = { name: "", role: "", csrf_token: "" };

export const isOperator = () => session.role === "operator";

async function request(method, path, body, headers = {}) {
  const response = await fetch(path, {
    method,
    headers: { "content-type": "application/json", "x-csrf-token": session.csrf_token, ...headers },
    body: body && JSON.stringify(body),
  });
  const text = await response.text();
  const isJson = response.headers.get("content-type") === "application/json";
  if (!response.ok) {
    throw Object.assign(new Error(isJson ? JSON.parse(text).error : text), { status: response.status });
  }
  return isJson ? JSON.parse(text) : text;
}

/** Leaves out what a form left empty. */
export const filled = (fields) => Object.fromEntries(Object.entries(fields).filter(([, value]) => value));

export const get = (path, query = {}) => request("GET", `v1/${path}?${new URLSearchParams(filled(query))}`);
export const post = (path, body) => request("POST", `v1/${path}`, body);

export const signIn = (token) => request("POST", "session", undefined, { authorization: `Bearer ${token}` });
export const signOut = () => request("DELETE", "session");
