// The dashboard, as an operator uses it. tests/dashboard.rs has put 10,000 stopped sandboxes in the store.
// The scenarios run in this order, against one Porthole. The outages come last, because they restart control.

import "./dashboard-access.test.js";
import "./dashboard-sandboxes.test.js";
import "./dashboard-actions.test.js";
import "./dashboard-egress.test.js";
import "./dashboard-rules.test.js";
import "./dashboard-policies.test.js";
import "./dashboard-approvals.test.js";
import "./dashboard-usage.test.js";
import "./dashboard-layout.test.js";
import "./dashboard-outages.test.js";
