// Starts Swagger UI for /docs.

const spec = await (await fetch("openapi.json")).json();

// Only the browser knows the prefix that a proxy has put before the routes.
spec.servers = [{ url: new URL(".", location).href.slice(0, -1) }];

SwaggerUIBundle({ spec, domNode: document.querySelector("main"), deepLinking: true, validatorUrl: null });
