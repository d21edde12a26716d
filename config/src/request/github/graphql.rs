//! Finds the repositories that a GraphQL operation touches at GitHub.
//!
//! GitHub's schema is one graph: from any issue, a query can go through its author to every repository that the token
//! can read. So a query may follow only the fields that are known to stay inside a repository. Of whatever else it
//! reaches, it may read only the identity.

use super::{Reference, Target, Targets, search};
use crate::request::gap::{Gap, Known, in_scope, require};
use crate::request::graphql::{Field, OperationType, Value};

/// The fields with selections that lead from a part of a repository to another part of the same repository.
const INSIDE: &str = "annotations answer baseRef branchProtectionRule category checkRuns checkSuite \
    checkSuites clientMutationId codeOfConduct comment commentEdge comments commit commits contactLinks context contexts \
    checkRunCountsByState statusContextCountsByState autoMergeRequest compare defaultBranchRef discussion discussionCategories \
    discussions edges entries file files fundingLinks history issue issueComment issueOrPullRequest issueTemplates issueType \
    issueTypes issues label labelable labels languages latestOpinionatedReviews latestRelease latestReviews licenseInfo \
    lockedRecord mergeCommit mergeQueue mergeQueueEntry milestone milestones node nodes object pageInfo parents \
    potentialMergeCommit primaryLanguage pullRequest pullRequestReview pullRequestTemplates pullRequests reactionGroups reactions \
    ref refs release releaseAssets releases replies replyTo repositoryTopics reviewRequests reviewThreads reviews status \
    statusCheckRollup subIssuesSummary target thread topic tree unlockedRecord workflow workflowRun";
/// The fields with selections that may lead out of the repository, and that a query may follow for an identity.
const OUTSIDE: &str = "assignableUsers assignedActors assignees author authors blockedBy blocking \
    closedByPullRequestsReferences closingIssuesReferences column committer defaultBranchRef edges editor enabledBy \
    fieldValueByName forks headRef headRepository headRepositoryOwner mentionableUsers mergedBy node nodes organization owner \
    pageInfo parent project projectCards projectItems projects projectsV2 repository requestedReviewer stargazers subIssues \
    suggestedActors templateRepository user users watchers";
const IDENTITY: &str = "__typename avatarUrl closed cursor databaseId date description email endCursor hasIssuesEnabled \
    hasNextPage hasPreviousPage hasWikiEnabled id isFork isPrivate login name nameWithOwner number optionId resourcePath \
    slug sshUrl startCursor state title totalCount url viewerPermission";
/// The mutations that change only the objects whose ids they are given.
const MUTATIONS: &str = "addAssigneesToAssignable addComment addDiscussionComment addLabelsToLabelable addPullRequestReview \
    addPullRequestReviewComment addPullRequestReviewThread addPullRequestReviewThreadReply addReaction addSubIssue closeIssue \
    closePullRequest convertPullRequestToDraft createDiscussion createIssue createLabel createLinkedBranch createPullRequest \
    createRef deleteIssueComment deleteRef disablePullRequestAutoMerge enablePullRequestAutoMerge lockLockable \
    markPullRequestReadyForReview mergePullRequest removeAssigneesFromAssignable removeLabelsFromLabelable removeReaction \
    reopenIssue reopenPullRequest replaceActorsForAssignable requestReviews requestReviewsByLogin resolveReviewThread \
    submitPullRequestReview unlockLockable unresolveReviewThread updateIssue updateIssueComment updateLabel updatePullRequest \
    updatePullRequestBranch updateRef";
const PARTICIPANTS: &str = "actorIds assigneeIds botIds teamIds userIds";
const MAX_TARGETS: usize = 100;
const MAX_ID_BYTES: usize = 512;

const OUTSIDE_REPOSITORIES: &str =
    "the service is confined to `repositories`, and a field of this query may lead out of them";

pub(crate) fn targets_of_operation(operation_type: OperationType, fields: &[Field]) -> Known<Targets> {
    let mut targets = Targets::new();
    for field in fields {
        match operation_type {
            _ if field.name == "__typename" => {}
            OperationType::Query => add_query(field, &mut targets)?,
            OperationType::Mutation => add_mutation(field, &mut targets)?,
            OperationType::Subscription => return Err(Gap::OutOfScope(OUTSIDE_REPOSITORIES)),
        }
    }
    require(targets.len() <= MAX_TARGETS, "it names more than 100 repositories and nodes").map(|()| targets)
}

fn add_query(field: &Field, targets: &mut Targets) -> Known<()> {
    let text = |wanted| match field.arguments.iter().find(|(name, _)| name == wanted) {
        Some((_, Value::Text(text))) => Ok(text),
        _ => Err(Gap::Unreadable("an argument that names a repository is not a plain string")),
    };
    match field.name.as_str() {
        "__schema" | "__type" | "rateLimit" => return Ok(()),
        "viewer" => return field.selections.iter().try_for_each(check_identity),
        "repository" => _ = targets.insert(Target::repository(text("owner")?, text("name")?)?),
        "search" => {
            in_scope(
                is_among("DISCUSSION ISSUE ISSUE_ADVANCED REPOSITORY", text("type")?),
                OUTSIDE_REPOSITORIES,
            )?;
            targets.extend(search::targets(text("query")?)?)
        }
        "node" | "nodes" => add_ids(&field.arguments, targets)?,
        _ => return Err(Gap::OutOfScope(OUTSIDE_REPOSITORIES)),
    }
    field.selections.iter().try_for_each(check_inside)
}

fn add_mutation(field: &Field, targets: &mut Targets) -> Known<()> {
    in_scope(
        is_among(MUTATIONS, &field.name),
        "the service is confined to `repositories`, and this mutation may reach beyond them",
    )?;
    let mut own = Targets::new();
    add_ids(&field.arguments, &mut own)?;
    in_scope(
        own.iter().any(|target| matches!(target, Target::Reference(_))),
        "its mutation names nothing in a repository",
    )?;
    targets.append(&mut own);
    field.selections.iter().try_for_each(check_inside)
}

fn add_ids(arguments: &[(String, Value)], targets: &mut Targets) -> Known<()> {
    for (name, value) in arguments.iter().filter(|(name, _)| name != "clientMutationId") {
        let is_id = is_among("id ids inReplyTo", name) || name.ends_with("Id") || name.ends_with("Ids");
        let items = if let Value::List(items) = value { items } else { std::slice::from_ref(value) };
        for item in items {
            match item {
                Value::Null => {}
                Value::Text(id) if is_id && id.len() <= MAX_ID_BYTES => {
                    let kind =
                        if is_among(PARTICIPANTS, name) { Target::Participant } else { Target::Reference };
                    targets.insert(kind(Reference::Node(id.clone())));
                }
                Value::Object(members) if !is_id => add_ids(members, targets)?,
                // A URL can stand for an id, as in `subIssueUrl`.
                Value::Text(_) | Value::Other if !is_id && !name.ends_with("Url") => {}
                _ => return Err(Gap::Unreadable("an argument that names a node is not a plain id")),
            }
        }
    }
    Ok(())
}

fn check_inside(field: &Field) -> Known<()> {
    // An issue type belongs to an organisation, and lists the issues of whichever repository this names.
    in_scope(field.arguments.iter().all(|(name, _)| name != "repositoryId"), OUTSIDE_REPOSITORIES)?;
    match field.selections.is_empty() || is_among(INSIDE, &field.name) {
        true => field.selections.iter().try_for_each(check_inside),
        false => check_identity(field),
    }
}

fn check_identity(field: &Field) -> Known<()> {
    // With arguments, these look up any repository or organisation by name.
    let is_lookup = ["organization", "repository"].contains(&&*field.name) && !field.arguments.is_empty();
    in_scope(
        is_among(if field.selections.is_empty() { IDENTITY } else { OUTSIDE }, &field.name) && !is_lookup,
        OUTSIDE_REPOSITORIES,
    )?;
    field.selections.iter().try_for_each(check_identity)
}

fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
}
