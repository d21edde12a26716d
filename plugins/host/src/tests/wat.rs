//! Misbehaving plugins, written in the WebAssembly text format.

/// A plugin whose `check` succeeds, and whose `on-request` runs `body` and then forwards.
pub(crate) fn component(body: &str) -> Vec<u8> {
    let text = format!(
        r#"(component
            (import "porthole:plugin/http@0.1.0" (instance $http
                (export "request" (type (sub resource)))
                (type $message (record (field "status" u16) (field "headers" (list (tuple string (list u8)))) (field "body" (list u8))))
                (export "message" (type $m (eq $message)))
                (type $refusal (record (field "reason" string) (field "answer" (option $m))))
                (export "refusal" (type $r (eq $refusal)))
                (type $outcome (variant (case "forward") (case "need-body" u32) (case "answer" $m) (case "refuse" $r)))
                (export "outcome" (type (eq $outcome)))))
            (import "porthole:plugin/injection@0.1.0" (instance $injection (export "keep-instance" (func))))
            (core func $keep (canon lower (func $injection "keep-instance")))
            (alias export $http "request" (type $request))
            (alias export $http "outcome" (type $outcome))
            (core func $drop (canon resource.drop $request))
            (core module $module
                (import "host" "drop" (func $drop (param i32)))
                (import "host" "keep" (func $keep))
                (global $calls (mut i32) (i32.const 0))
                (memory (export "memory") 1)
                (func (export "check") (result i32) (i32.const 0))
                (func (export "on-request") (param i32) (result i32) {body} (call $drop (local.get 0)) (i32.const 0)))
            (core instance $core (instantiate $module (with "host" (instance (export "drop" (func $drop)) (export "keep" (func $keep))))))
            (alias core export $core "memory" (core memory $memory))
            (func (export "check") (result (result (error string)))
                (canon lift (core func $core "check") (memory $memory)))
            (func (export "on-request") (param "request" (borrow $request)) (result (result $outcome (error string)))
                (canon lift (core func $core "on-request") (memory $memory))))"#
    );
    wat::parse_str(text).unwrap()
}

pub(crate) const LOOPS: &str = "(loop (br 0))";
pub(crate) const TRAPS: &str = "unreachable";
/// Grows its memory to the limit, and then writes past the end.
pub(crate) const EATS_MEMORY: &str = "(loop (br_if 0 (i32.ne (memory.grow (i32.const 16)) (i32.const -1))))
    (i32.store (i32.const 134217728) (i32.const 1))";
