//! Tests of the shipped `git-guard` plugin.

use super::*;

fn push(lines: &[String]) -> String {
    lines.iter().map(|line| format!("{:04x}{line}", line.len() + 4)).collect::<String>() + "0000PACK"
}

#[tokio::test]
async fn it_refuses_a_forbidden_push_however_it_is_encoded() {
    let (id, none) = ("a".repeat(40), "0".repeat(40));
    let update = |name: &str| format!("{none} {id} {name}\n");
    let many = |last: &str| [vec![update("refs/heads/agent/a"); 500], vec![update(last)]].concat();
    let usual = "POST /r.git/git-receive-pack";
    for (line, body, passes) in [
        (
            usual,
            push(&[format!("shallow {id}"), update("refs/heads/agent/a/b"), update("refs/tags/v1")]),
            true,
        ),
        (usual, push(&many("refs/heads/dev")), true),
        (usual, "0000".into(), true),
        ("POST /r.git/git-upload-pack", "anything".into(), true),
        (usual, push(&many("refs/heads/main")), false),
        (usual, push(&[format!("{id} {none} refs/heads/dev\0report-status")]), false),
        (usual, push(&[update("refs/heads/agent/../main")]), false),
        (usual, push(&[update("refs/heads/dev2")]), false),
        (usual, push(&[update("refs/notes/dev")]), false),
        (usual, push(&[update("dev")]), false),
        (usual, push(&["push-cert\0".into(), update("refs/heads/main")]), false),
        (usual, format!("{id} {id} refs/heads/dev\n"), false),
        ("POST /r.git/GIT-receive-pac%6b/", push(&[update("refs/heads/main")]), false),
    ] {
        let invocation = Invocation::new(
            plugin("git-guard"),
            grant("config = { branches = ['dev', 'agent/*'], tags = ['v*'] }", &[]),
        );
        match forwarded(&invocation, request(line, &[], body.clone())).await {
            Ok(sent) => {
                assert!(passes && sent.into_body().collect().await.unwrap().to_bytes() == body, "{body:.200}")
            }
            Err(reason) => assert!(!passes, "{reason}"),
        }
    }
}
