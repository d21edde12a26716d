//! Policies that are generated from the egress log.

use super::*;

#[test]
fn a_learned_policy_is_short_and_leaves_out_what_was_refused_on_purpose() {
    let auditor = evaluator(
        "mode = 'audit'\n[[allow]]\nhosts = ['in.test']\nprivate = true\n[[deny]]\nhosts = ['bad.test']",
    );
    let tried = [
        "b.test",
        "http://a.test/x",
        "ssh://git.test",
        "git.test",
        "in.test @10.0.0.1",
        "udp://1.1.1.1:123",
        "bad.test",
        "near.test @10.0.0.2",
    ];
    let mut events = Vec::from(tried.map(|tried| {
        let attempt = attempt(tried);
        let mut event =
            Event::of(if tried.starts_with("udp") { Protocol::Udp } else { Protocol::Tcp }, &attempt);
        event.address = attempt.peer.map(|peer| peer.address);
        event.set_verdict(&auditor.evaluate(&attempt));
        event
    }));
    for name in ["c.test", "git.test", "\"]\nmode = 'audit"] {
        events.push(Event { cause: Some(Cause::Host), ..Event::new(Protocol::Dns, Some(name.into()), None) });
    }
    let learned = learn(&"p".parse().unwrap(), &events);
    assert_eq!(learned.matches("[[allow]]").count(), 4, "{learned}");
    assert!(
        learned.contains(r#"hosts = ["a.test", "b.test", "c.test"]"#) && learned.contains("#   bad.test: "),
        "{learned}"
    );
    assert_eq!(
        tried.map(|tried| is_forwarded(&evaluator(&learned).evaluate(&attempt(tried)))),
        [true, true, true, true, true, true, false, false]
    );
}
