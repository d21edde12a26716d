//! What a request asks of its server: one message, or each message of a batch.

use std::collections::{BTreeMap, BTreeSet};

use http::HeaderMap;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING, UPGRADE};

use super::gap::{Gap, Known, require};
use super::github::{self, Targets};
use super::graphql::{ExpansionLimit, Field, OperationType};
use super::graphql_http::{self, Resolved};
use super::json::Pointer;
use super::mcp::McpMessage;
use super::media_type::MediaType;
use super::parameters::{Parameters, Values};

const MAX_BATCH: usize = 1000;
/// The most tools and top-level fields in one request. The log names them all.
const MAX_CALLS: usize = 64;

/// The parts of a request that the rules for it need.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Reads {
    /// Whether a rule matches query parameters, which a form in the body can also set.
    pub(crate) parameters: bool,
    pub(crate) pointers: BTreeSet<Pointer>,
    pub mcp: bool,
    pub(crate) graphql: bool,
}

impl Reads {
    /// Also finds the tools and operations, for a person to see.
    pub fn with_calls(self) -> Self {
        Self { mcp: true, graphql: true, ..self }
    }

    pub fn needs_body(&self, headers: &HeaderMap) -> bool {
        self.needs_messages() || self.needs_form(headers)
    }

    pub(super) fn needs_form(&self, headers: &HeaderMap) -> bool {
        let is_handshake = headers.contains_key(UPGRADE)
            && !headers.contains_key(CONTENT_LENGTH)
            && !headers.contains_key(TRANSFER_ENCODING);
        self.parameters && !is_handshake && MediaType::of(headers) == Ok(MediaType::Form)
    }

    fn needs_messages(&self) -> bool {
        self.mcp || self.graphql || !self.pointers.is_empty()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Message {
    pub(crate) fields: Known<BTreeMap<Pointer, Known<Values>>>,
    /// `None` if the message is not JSON-RPC.
    pub(crate) mcp: Known<Option<McpMessage>>,
    /// `None` if the message is not GraphQL.
    pub(crate) graphql: Known<Option<Operation>>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Operation {
    pub(crate) operation_type: OperationType,
    /// The top-level fields. `__typename` is left out if there are others, since clients add it unasked.
    pub(crate) fields: BTreeSet<String>,
    pub(crate) nested_fields: BTreeSet<String>,
    /// What the operation would touch if the server were GitHub.
    pub(crate) github_targets: Known<Targets>,
}

impl Message {
    pub(super) fn missing(gap: Gap) -> Self {
        Self { fields: Err(gap), mcp: Err(gap), graphql: Err(gap) }
    }

    pub(crate) fn field(&self, pointer: &Pointer) -> Known<&Values> {
        let fields = self.fields.as_ref().map_err(|gap| *gap)?;
        fields.get(pointer).ok_or(Gap::NotRead)?.as_ref().map_err(|gap| *gap)
    }

    pub(crate) fn tool(&self) -> Option<&str> {
        if let Ok(Some(McpMessage::CallTool(name))) = &self.mcp { Some(name) } else { None }
    }

    pub(crate) fn operation(&self) -> Known<Option<&Operation>> {
        self.graphql.as_ref().map(Option::as_ref).map_err(|gap| *gap)
    }

    /// Returns at least one message.
    pub(super) fn read_all(
        reads: &Reads,
        query: &Parameters,
        headers: &HeaderMap,
        body: &[u8],
    ) -> Known<Vec<Self>> {
        if !reads.needs_messages() {
            return Err(Gap::NotRead);
        }
        let limit = &mut ExpansionLimit::default();
        let mut graphql =
            |resolve: &dyn Fn(&mut ExpansionLimit) -> Resolved| match (reads.graphql, body.is_empty()) {
                (false, _) => Err(Gap::NotRead),
                (true, true) => resolve(limit).map(Operation::of),
                (true, false) => graphql_http::check_body(query, body, || resolve(limit)).map(Operation::of),
            };
        let messages = if body.is_empty() {
            let fields = reads.pointers.iter().map(|pointer| (pointer.clone(), Ok(Values::default())));
            let graphql = graphql(&|limit| graphql_http::from_query(query, limit));
            BTreeSet::from([Self {
                fields: Ok(fields.collect()),
                mcp: Ok(Some(McpMessage::Bodiless)),
                graphql,
            }])
        } else if MediaType::of(headers)? == MediaType::Graphql {
            let graphql = graphql(&|limit| graphql_http::from_document(body, limit));
            BTreeSet::from([Self { graphql, ..Self::missing(Gap::Unreadable("its body is not JSON")) }])
        } else {
            let root = MediaType::of(headers)?.parse_json(body)?;
            let batch = root.items().filter(|items| !items.is_empty()).unwrap_or(vec![root]);
            require(batch.len() <= MAX_BATCH, "its batch has more than 1,000 messages")?;
            let mut messages = BTreeSet::new();
            for message in batch {
                let field =
                    |pointer: &Pointer| (pointer.clone(), message.at(pointer).and_then(Values::of_json));
                let fields = reads.pointers.iter().map(field).collect();
                messages.insert(Self {
                    fields: Ok(fields),
                    mcp: if reads.mcp { McpMessage::read(message, headers) } else { Err(Gap::NotRead) },
                    graphql: graphql(&|limit| graphql_http::from_json(message, limit)),
                });
            }
            messages
        };
        let fields = messages
            .iter()
            .flat_map(|message| message.graphql.iter().flatten())
            .map(|operation| operation.fields.len());
        let calls = fields.sum::<usize>() + messages.iter().filter_map(Self::tool).count();
        require(calls <= MAX_CALLS, "it calls more than 64 different tools or top-level fields")?;
        Ok(Vec::from_iter(messages))
    }
}

impl Operation {
    fn of(resolved: Option<(OperationType, Vec<Field>)>) -> Option<Self> {
        let (operation_type, selections) = resolved?;
        let mut fields = BTreeSet::from_iter(selections.iter().map(|field| field.name.clone()));
        if fields.len() > 1 {
            fields.remove("__typename");
        }
        let (mut nested_fields, mut parents) = (BTreeSet::new(), Vec::from_iter(&selections));
        while let Some(parent) = parents.pop() {
            nested_fields.extend(parent.selections.iter().map(|field| field.name.clone()));
            parents.extend(&parent.selections);
        }
        let github_targets = github::targets_of_operation(operation_type, &selections);
        Some(Self { operation_type, fields, nested_fields, github_targets })
    }
}
