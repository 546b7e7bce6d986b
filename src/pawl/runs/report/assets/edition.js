"use strict";
// An open page loads its own file in a hidden frame, to learn whether the run has rewritten it. That is all that a page
// from file:// may read. The copy in the frame says which edition it is, and loads no further.

const EDITION = document.documentElement.dataset.edition;

if (window !== parent && location.search.startsWith("?edition")) {
  parent.postMessage({ edition: EDITION }, "*");
  window.stop();
}
