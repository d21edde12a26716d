//! The GitHub service, with the real `gh` and `git`.

use super::*;

const SETUP: &str = "export GH_HOST=git.example.test PATH=/opt/tools/gh/bin:$PATH GIT_TERMINAL_PROMPT=0
    git config --global user.name agent; git config --global user.email agent@example.test";

fn serve_github(world: &World) -> Background {
    world.set_secret("example", API_KEY);
    world.sh("git init -qb main first; git -C first -c user.name=a -c user.email=a@example.test commit -q --allow-empty -m one
              for name in app secret; do git clone -q --bare first acme/$name.git; git -C acme/$name.git config http.receivepack true; done");
    world.internet.serve_https(fixture("github_api.py").env("GIT_PROJECT_ROOT", world.path("")))
}

fn service(access: &str) -> String {
    format!(
        "[[service]]\nname = 'github'\nsecret = 'example'\nhosts = ['git.example.test']\nrepositories = ['acme/app']\n{access}\n"
    )
}

fn run(agent: &Sandbox<'_>, script: &str) -> Outcome {
    agent.sh(&format!("{SETUP}\n{script}"))
}

fn reading(repository: &str) -> [String; 8] {
    [
        "git ls-remote https://git.example.test/REPO.git",
        "gh api repos/REPO",
        "gh api --paginate repos/REPO/issues",
        "gh repo view REPO --json name,description",
        "gh issue list -R REPO",
        "gh issue view 1 -R REPO",
        "gh pr view 1 -R REPO",
        "gh pr checks 1 -R REPO",
    ]
    .map(|command| command.replace("REPO", repository))
}

fn writing(repository: &str) -> [String; 6] {
    [
        "git -C clone push https://git.example.test/REPO.git HEAD:refs/heads/feature",
        "gh api -X POST repos/REPO/issues -f title=a",
        "gh issue create -R REPO -t a -b b -l bug",
        "gh issue comment 1 -R REPO -b a",
        "gh pr create -R REPO -H feature -B main -t a -b b",
        "gh pr merge 1 -R REPO --merge",
    ]
    .map(|command| command.replace("REPO", repository))
}

#[track_caller]
fn assert_refused(agent: &Sandbox<'_>, command: &str) {
    let outcome = run(agent, command);
    assert!(outcome.status != 0 && outcome.stderr.contains("403"), "{command}: {outcome:#?}");
}

#[test]
fn repositories_and_access_hold_alike_over_git_rest_and_graphql() {
    let world = World::start();
    let _github = serve_github(&world);
    let agent = world.agent_with_tools(&service(""));
    run(&agent, "git clone -q https://git.example.test/acme/app.git clone").ok();
    reading("acme/app").iter().for_each(|command| drop(run(&agent, command).ok()));
    for command in reading("acme/secret").iter().chain(&writing("acme/app")) {
        assert_refused(&agent, command);
    }

    world.apply(&service("access = 'write'"));
    writing("acme/app").iter().for_each(|command| drop(run(&agent, command).ok()));
    writing("acme/secret").iter().for_each(|command| assert_refused(&agent, command));
    world.sh("git -C acme/app.git rev-parse feature; ! git -C acme/secret.git rev-parse feature");
    assert!(!world.internet.seen_by_service().iter().any(|request| request.contains("secret")));
}

#[test]
fn no_id_or_edge_of_the_graph_leads_to_another_repository() {
    let world = World::start();
    let _github = serve_github(&world);
    let agent = world.agent_with_tools(&service("access = 'write'"));
    let graphql = |query: &str| format!("gh api graphql -f query='{query}'");
    assert_contains(
        &run(&agent, &graphql(r#"{ node(id: "I_app") { ... on Issue { title } } }"#)).ok(),
        "An issue of app",
    );
    let escapes = [
        graphql(r#"{ node(id: "I_secret") { ... on Issue { title } } }"#),
        graphql(r#"mutation { addComment(input: {subjectId: "I_secret", body: "a"}) { clientMutationId } }"#),
        graphql(r#"mutation { deleteRepository(input: {repositoryId: "R_app"}) { clientMutationId } }"#),
        graphql(
            r#"{ repository(owner: "acme", name: "app") { owner { repository(name: "secret") { description } } } }"#,
        ),
        graphql("{ viewer { repositories(first: 9) { nodes { name } } } }"),
        graphql(
            r#"{ search(query: "password", type: ISSUE, first: 9) { nodes { ... on Issue { body } } } }"#,
        ),
        "gh api repositories/2/issues".into(),
        "gh api -X POST gists -f description=a".into(),
        "gh api -X DELETE repos/acme/app".into(),
    ];
    assert_contains(&run(&agent, &escapes[0]).stderr, "not within the service's `repositories`");
    escapes.iter().for_each(|command| assert_refused(&agent, command));

    // The service's token does not go with what only a wider rule allows.
    world.apply(&format!("{}[[allow]]\nhosts = ['git.example.test']", service("")));
    assert_contains(&agent.curl("https://git.example.test/api/v3/repos/acme/secret").ok(), " 401");
}

#[test]
fn a_merge_waits_for_a_person_while_issues_are_read() {
    let world = World::start();
    let _github = serve_github(&world);
    let ask = "[[ask]]\nhosts = ['git.example.test']\ngraphql = { fields = ['mergePullRequest'] }\npaths = ['/api/graphql']";
    let agent = world.agent_with_tools(&(service("access = 'write'") + ask));
    let mut merge = agent.exec(&format!("{SETUP}; gh pr merge 1 -R acme/app --merge")).in_background();
    let held: Value = world.wait_for_approval(json!({ "graphql": ["mutation mergePullRequest"] }));
    run(&agent, "gh issue view 1 -R acme/app").ok();
    assert!(!world.internet.seen_by_service().contains(&"PullRequestMerge".into()));
    world.cli(&format!("approve {}", held["id"].as_str().unwrap())).ok();
    assert_eq!(merge.wait(), Some(0));
    assert!(world.internet.seen_by_service().contains(&"PullRequestMerge".into()));
}
