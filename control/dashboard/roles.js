// Which buttons a key is shown. The API decides for itself what a key may do.

/** @import { Key } from "./model.js" */

/** @param {Key} key */
export const mayOperate = ({ role }) => role === "admin" || role === "sandboxes";

/** @param {Key} key */
export const mayEditPolicies = ({ role }) => role === "admin" || role === "policy";

/**
 * Whether the key may overrule or change the ceiling.
 *
 * @param {Key} key
 */
export const isOperator = ({ role, tenant }) => role === "admin" && !tenant;
