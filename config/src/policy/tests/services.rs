//! `[[service]]`, and GitHub's repositories over git, REST and GraphQL.

use super::*;
use crate::request::github::{Owner, Reference};

fn github(keys: &str) -> Evaluator {
    evaluator(&format!("[[service]]\nname = 'github'\nsecret = 's'\n{keys}"))
}

/// Whether the request passes. It must then get the token, and otherwise not. An id ends in its repository's name.
#[track_caller]
fn passes(evaluator: &Evaluator, text: &str) -> bool {
    let mut attempt = request(evaluator, text);
    let mut details = Arc::unwrap_or_clone(attempt.details.take().unwrap());
    let owner = |reference: &Reference| match reference {
        Reference::Node(id) if id == "U" => Owner::Account,
        Reference::Node(id) => {
            id.split_once('_').map_or(Owner::Unknown, |(_, name)| Owner::Repository(format!("acme/{name}")))
        }
        Reference::Number(number) => {
            Owner::Repository(if *number == 1 { "Acme/App" } else { "acme/secret" }.into())
        }
    };
    details.github_owners = evaluator
        .github_references(&attempt, &details)
        .into_iter()
        .map(|id| (id.clone(), owner(&id)))
        .collect();
    let Content::Request(line) = &attempt.content else { unreachable!() };
    let has_token = evaluator
        .injections(&attempt)
        .iter()
        .any(|injection| injection.applies(line, Some(&details), true) == Some(true));
    let passes =
        evaluator.evaluate(&Attempt { details: Some(details.into()), ..attempt }).outcome == Outcome::Allowed;
    assert_eq!(passes, has_token, "{text}");
    passes
}

#[test]
fn repositories_and_access_hold_alike_over_git_rest_and_graphql() {
    let graphql = |query: &str| {
        format!(
            "POST api.github.com/graphql\n\n{}",
            json!({ "query": query, "variables": { "name": "REPO" } })
        )
    };
    let reads = [
        "GET github.com/acme/REPO.git/info/refs?service=git-upload-pack".into(),
        "POST github.com/ACME/REPO/git-upload-pack".into(),
        "POST github.com/acme/REPO.git/info/lfs/objects/batch\n\n{\"operation\":\"download\"}".into(),
        "GET api.github.com/repos/acme/REPO/contents/a%2Fb".into(),
        "GET api.github.com/search/issues?q=is:open+%22a+b%22+repo:acme/REPO".into(),
        "GET raw.githubusercontent.com/acme/REPO/main/a".into(),
        graphql(
            "query($name: String!) { r: repository(owner: \"acme\", name: $name) { issues { nodes { body author { login } } } } }",
        ),
        graphql(
            "query($other: String = \"REPO\") { repository(owner: \"acme\", name: $other) { id } viewer { login } }",
        ),
        graphql("{ node(id: \"PR_REPO\") { ... on PullRequest { title } } }"),
    ];
    let writes = [
        "GET github.com/acme/REPO.git/info/refs?service=git-receive-pack".into(),
        "POST github.com/acme/REPO.git/git-receive-pack".into(),
        "POST github.com/acme/REPO.git/info/lfs/objects/batch\n\n{\"operation\":\"upload\"}".into(),
        "POST api.github.com/repos/acme/REPO/issues".into(),
        "GET api.github.com/repos/acme/REPO/issues/1\nx-http-method-override: DELETE".into(),
        graphql(
            "mutation { createIssue(input: { repositoryId: \"R_REPO\", assigneeIds: [\"U\"] }) { issue { url } } }",
        ),
        graphql(
            "mutation { addLabelsToLabelable(input: { labelableId: \"I_app\", labelIds: [\"L_REPO\"] }) { __typename } }",
        ),
    ];
    for (keys, expected) in [
        ("", [true, true, false, false]),
        ("access = 'write'", [true; 4]),
        ("repositories = ['acme/app']", [true, false, false, false]),
        ("repositories = ['acme/a*']\naccess = 'write'", [true, false, true, false]),
    ] {
        let cases = [(&reads[..], "app"), (&reads, "secret"), (&writes, "app"), (&writes, "secret")];
        for ((requests, repository), expected) in cases.into_iter().zip(expected) {
            for request in requests.iter().map(|request: &String| request.replace("REPO", repository)) {
                assert_eq!(passes(&github(keys), &request), expected, "{keys}: {request}");
            }
        }
    }
}

#[test]
fn no_way_leads_out_of_the_listed_repositories() {
    let evaluator = github("repositories = ['acme/app']\naccess = 'write'");
    assert!(
        passes(&evaluator, "GET api.github.com/repositories/1/issues?page=2")
            && passes(&evaluator, "GET api.github.com/user")
    );
    for request in [
        "GET api.github.com/repositories/2/issues",
        "GET api.github.com/repos/acme/app/../secret",
        "GET api.github.com/repos/acme/app/%2e%2e/secret",
        "GET api.github.com/user/repos",
        "POST api.github.com/gists",
        "POST api.github.com/repos/acme/app/transfer",
        "POST api.github.com/repos/acme/app/hooks",
        "PATCH api.github.com/repos/acme/app",
        "GET api.github.com/search/code?q=a",
        "GET api.github.com/search/code?q=repo:acme/app+org:acme",
        "GET api.github.com/search/code?q=repo:acme/app+OR+a",
        "GET api.github.com/search/code?q=%22a+repo:acme/app+b%22",
        "GET api.github.com/search/code?q=repo:acme/app&q=a",
    ] {
        assert!(!passes(&evaluator, request), "{request}");
    }
    let within = |fields: &str| format!("{{ repository(owner: \"acme\", name: \"app\") {{ {fields} }} }}");
    for query in [
        &within("owner { repositories { nodes { name } } }"),
        &within("owner { repository(name: \"secret\") { description } }"),
        &within("parent { object(expression: \"HEAD:a\") { ... on Blob { text } } }"),
        &within("issues { nodes { author { ... on User { issues { nodes { body } } } } } }"),
        &within(
            "issue(number: 1) { timelineItems { nodes { ... on CrossReferencedEvent { source { __typename } } } } }",
        ),
        "{ repository(owner: \"acme\", name: \"\"\"app\"\"\") { id } }",
        &within("issueTypes { nodes { issues(repositoryId: \"R_secret\") { nodes { body } } } }"),
        "{ search(query: \"repo:acme/app\", type: USER) { nodes { ... on User { issues { nodes { body } } } } } }",
        "{ viewer { repositories { totalCount } } }",
        "{ node(id: \"U\") { ... on User { issues { nodes { body } } } } }",
        "{ node(id: \"unknown\") { id } }",
        "{ organization(login: \"acme\") { id } }",
        "mutation { addComment(input: { subjectId: \"U\" }) { __typename } }",
        "mutation { cloneTemplateRepository(input: { repositoryId: \"R_app\" }) { __typename } }",
    ] {
        assert!(
            !passes(&evaluator, &format!("POST api.github.com/graphql\n\n{}", json!({ "query": query }))),
            "{query}"
        );
    }
}

#[test]
fn a_wider_rule_does_not_widen_the_token() {
    let evaluator = evaluator(
        "include = ['github']\n[[service]]\nname = 'github'\nsecret = 's'\nrepositories = ['acme/app']",
    );
    let attempt = request(&evaluator, "GET api.github.com/repos/other/public");
    let Content::Request(line) = &attempt.content else { unreachable!() };
    assert_eq!(evaluator.evaluate(&attempt).outcome, Outcome::Allowed);
    assert_eq!(
        evaluator.injections(&attempt)[0].applies(line, attempt.details.as_deref(), true),
        Some(false)
    );
}

#[test]
fn a_service_needs_no_other_table_and_its_mistakes_are_explained() {
    for name in ["anthropic", "gemini", "github", "openai", "together"] {
        assert_eq!(parse(&format!("[[service]]\nname = '{name}'\nsecret = 's'")).unwrap().warnings(), []);
    }
    for (keys, expected) in [
        ("name = 'antropic'", "the nearest known one is `anthropic`"),
        ("name = 'openai'\nrepositories = ['a/b']", "belong to the service \"github\""),
        ("name = 'openai'\nhosts = ['*']", "any host that a guest picks"),
        ("name = 'openai'\nbudget = { per = '1d' }", "needs `tokens` or `requests`"),
        ("name = 'github'\nrepositories = ['https://github.com/a/b']", "write \"OWNER/NAME\""),
        ("name = 'github'\n[[deny]]\nhosts = ['a.test']\ngraphql.fields = ['a.b']", "without its parents"),
        ("name = 'github'\nbudget = { tokens = 1, per = '1d' }", "no tokens to count"),
    ] {
        let message = parse(&format!("[[service]]\nsecret = 's'\n{keys}")).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
