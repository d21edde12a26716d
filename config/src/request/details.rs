//! All that has been read of one request.

use std::collections::{BTreeMap, BTreeSet};

use http::{HeaderMap, Uri};

use super::gap::{Gap, Known};
use super::github::{Owner, Reference};
use super::graphql::OperationType;
use super::mcp::McpMessage;
use super::media_type::MediaType;
use super::message::{Message, Operation, Reads};
use super::parameters::Parameters;

#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub uri: &'a Uri,
    pub headers: &'a HeaderMap,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Details {
    pub(crate) parameters: Known<Parameters>,
    pub(crate) headers: Known<HeaderMap>,
    /// Never empty.
    pub(crate) messages: Vec<Message>,
    /// What GitHub has said of the ids in the request.
    pub github_owners: BTreeMap<Reference, Owner>,
    /// Whether a part that was not read counts in the request's favour. The verdict then says whether some such
    /// request could pass. Otherwise the request is refused.
    pub is_hypothetical: bool,
}

impl Details {
    /// `body` is decompressed. It is ignored unless [`Reads::needs_body`].
    pub fn read(reads: &Reads, Head { uri, headers }: Head<'_>, body: Known<&[u8]>) -> Self {
        let query = Parameters::new(uri.query().unwrap_or_default());
        let messages = body.and_then(|body| Message::read_all(reads, &query, headers, body));
        let parameters = match MediaType::of(headers) {
            _ if reads.needs_form(headers) => body.and_then(|form| query.with_form(form)),
            _ if !reads.parameters => Ok(query),
            Ok(MediaType::Multipart) => Err(Gap::Unreadable(
                "its body is a multipart form, whose fields a server may take for the query's",
            )),
            kind => kind.map(|_| query),
        };
        let messages = messages.unwrap_or_else(|gap| vec![Message::missing(gap)]);
        Self { parameters, headers: Ok(headers.clone()), messages, ..Self::not_read() }
    }

    pub fn not_read() -> Self {
        let (gap, github_owners) = (Gap::NotRead, BTreeMap::new());
        let messages = vec![Message::missing(gap)];
        Self { parameters: Err(gap), headers: Err(gap), messages, github_owners, is_hypothetical: false }
    }

    /// A request of which nothing is known but these results of [`Self::tools`] and [`Self::operations`].
    pub fn hypothetical(tools: &[String], operations: &[String]) -> Self {
        let unknown = || Message { mcp: Ok(None), graphql: Ok(None), ..Message::missing(Gap::NotRead) };
        let tools = tools
            .iter()
            .map(|tool| Message { mcp: Ok(Some(McpMessage::CallTool(tool.clone()))), ..unknown() });
        let operations = operations.iter().filter_map(|text| {
            let (operation_type, field) = OperationType::split(text)?;
            let (fields, nested_fields) = ([field.into()].into(), BTreeSet::new());
            let operation =
                Operation { operation_type, fields, nested_fields, github_targets: Err(Gap::NotRead) };
            Some(Message { graphql: Ok(Some(operation)), ..unknown() })
        });
        let mut messages = Vec::from_iter(tools.chain(operations));
        messages.extend(messages.is_empty().then(|| Message::missing(Gap::NotRead)));
        Self { messages, is_hypothetical: true, ..Self::not_read() }
    }

    /// The MCP tools that the request calls, sorted.
    pub fn tools(&self) -> Vec<String> {
        BTreeSet::from_iter(self.messages.iter().filter_map(Message::tool))
            .into_iter()
            .map(String::from)
            .collect()
    }

    /// The request's top-level GraphQL fields, sorted, each as in `mutation createIssue`.
    pub fn operations(&self) -> Vec<String> {
        let operations = self.messages.iter().flat_map(|message| message.graphql.iter().flatten());
        let named = operations.flat_map(|Operation { operation_type, fields, .. }| {
            fields.iter().map(move |field| format!("{operation_type} {field}"))
        });
        Vec::from_iter(BTreeSet::from_iter(named))
    }

    /// Whether a server could find a tool call or an operation that [`Self::tools`] and [`Self::operations`] lack.
    pub fn may_hide_calls(&self) -> bool {
        self.messages.iter().any(|message| match (&message.mcp, &message.graphql) {
            (Ok(Some(McpMessage::Bodiless) | None) | Err(_), Err(_)) | (Err(_), Ok(None)) => true,
            (Ok(_) | Err(_), _) => false,
        })
    }

    /// Whether the body is an MCP message, even one that calls no tool.
    pub(crate) fn is_mcp(&self) -> bool {
        self.messages
            .iter()
            .any(|message| message.mcp.iter().flatten().any(|message| *message != McpMessage::Bodiless))
    }

    /// Whether the response could hold a result of `tools/list`. A GET can resume the stream of an earlier request.
    pub fn may_list_tools(&self) -> bool {
        let lists =
            |message: &Message| matches!(message.mcp, Ok(Some(McpMessage::ListTools | McpMessage::Bodiless)));
        self.messages.iter().any(lists)
    }
}

impl OperationType {
    /// Splits an item of [`Details::operations`].
    pub(crate) fn split(text: &str) -> Option<(Self, &str)> {
        let (keyword, field) = text.split_once(' ')?;
        Some((
            [Self::Query, Self::Mutation, Self::Subscription]
                .into_iter()
                .find(|known| known.to_string() == keyword)?,
            field,
        ))
    }
}
