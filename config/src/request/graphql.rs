//! Resolves a GraphQL document into the fields that a server would execute: one operation, with its fragments and
//! variables in place, and without aliases. Directives are ignored, so a field under `@skip` still counts.

use std::collections::{HashMap, HashSet};

use apollo_parser::Parser;
use apollo_parser::cst::CstNode;
use apollo_parser::cst::{self, Definition, Selection};
use serde::{Deserialize, Serialize};

use super::gap::{Gap, Known, require};
use super::json::{Json, Object};

const MAX_TOKENS: usize = 100_000;
const MAX_DEPTH: usize = 64;
const MAX_NAME_BYTES: usize = 128;
/// Bounds the expansion of all documents in one request, which fragments can make exponential.
const MAX_EXPANDED_BYTES: usize = 8 << 20;
/// What each selection and value counts for, besides its text.
const NODE_BYTES: usize = 128;

const MALFORMED: Gap =
    Gap::Unreadable("its GraphQL is malformed, or has more than 100,000 tokens or 64 levels");

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OperationType {
    Query,
    Mutation,
    Subscription,
}

displayed_as_serialized!(OperationType);

pub(super) struct Field {
    pub(super) name: String,
    pub(super) arguments: Vec<(String, Value)>,
    pub(super) selections: Vec<Field>,
}

pub(super) enum Value {
    Null,
    /// A string, or an enum's value, which a variable gives as a string.
    Text(String),
    List(Vec<Value>),
    Object(Vec<(String, Value)>),
    /// A number, a boolean or a block string.
    Other,
}

/// How many more bytes a request's documents may expand to.
pub(super) struct ExpansionLimit(usize);

impl Default for ExpansionLimit {
    fn default() -> Self {
        Self(MAX_EXPANDED_BYTES)
    }
}

impl ExpansionLimit {
    fn spend(&mut self, bytes: usize) -> Known<()> {
        let left = self.0.checked_sub(NODE_BYTES + bytes);
        self.0 = left
            .ok_or(Gap::Unreadable("its GraphQL is too large once fragments and variables are in place"))?;
        Ok(())
    }
}

pub(super) fn resolve(
    source: &str,
    operation_name: Option<&str>,
    variables: Option<Object<'_>>,
    limit: &mut ExpansionLimit,
) -> Known<(OperationType, Vec<Field>)> {
    // Parsers disagree on whether these end a comment.
    let has_odd_break = source
        .replace("\r\n", "\n")
        .contains(['\r', '\0', '\u{b}', '\u{c}', '\u{85}', '\u{2028}', '\u{2029}']);
    require(!has_odd_break, "its GraphQL has an unusual line break")?;
    let tree = Parser::new(source).token_limit(MAX_TOKENS).recursion_limit(MAX_DEPTH).parse();
    tree.errors().next().map_or(Ok(()), |_| Err(MALFORMED))?;

    let (mut operations, mut fragments) = (Vec::new(), Vec::new());
    for definition in tree.document().definitions() {
        match definition {
            Definition::OperationDefinition(operation) => operations
                .push((operation.name().map(|name| name.text().to_string()).unwrap_or_default(), operation)),
            Definition::FragmentDefinition(fragment) => fragments.push((
                text_of(fragment.fragment_name().and_then(|name| name.name()))?,
                fragment.selection_set(),
            )),
            _ => return Err(MALFORMED),
        }
    }
    let mut operations = distinct(operations)?;
    operations.retain(|(name, _)| operation_name.is_none_or(|wanted| wanted == name));
    let [(_, operation)] = &operations[..] else {
        return Err(Gap::Unreadable("its `operationName` does not select exactly one operation"));
    };

    let definitions =
        operation.variable_definitions().into_iter().flat_map(|list| list.variable_definitions());
    let defaults = definitions.map(|definition| {
        let default = definition.default_value().and_then(|default| default.value());
        Ok((text_of(definition.variable().and_then(|variable| variable.name()))?, default))
    });
    let mut expansion = Expansion {
        fragments: HashMap::from_iter(distinct(fragments)?),
        defaults: HashMap::from_iter(distinct(defaults.collect::<Known<_>>()?)?),
        variables: variables.into_iter().flat_map(|variables| variables.0).collect(),
        limit,
    };
    let operation_type = match operation.operation_type() {
        Some(keyword) if keyword.mutation_token().is_some() => OperationType::Mutation,
        Some(keyword) if keyword.subscription_token().is_some() => OperationType::Subscription,
        Some(_) | None => OperationType::Query,
    };
    Ok((operation_type, expansion.fields(operation.selection_set(), 0)?))
}

struct Expansion<'a> {
    fragments: HashMap<String, Option<cst::SelectionSet>>,
    defaults: HashMap<String, Option<cst::Value>>,
    variables: HashMap<String, Json<'a>>,
    limit: &'a mut ExpansionLimit,
}

impl Expansion<'_> {
    /// A fragment counts as a level, so the limit on depth also ends a cycle of fragments.
    fn fields(&mut self, selections: Option<cst::SelectionSet>, depth: usize) -> Known<Vec<Field>> {
        let mut fields = Vec::new();
        for selection in selections.into_iter().flat_map(|set| set.selections()) {
            self.limit.spend(0)?;
            match selection {
                _ if depth > MAX_DEPTH => return Err(MALFORMED),
                Selection::Field(field) => {
                    let arguments = field.arguments().into_iter().flat_map(|list| list.arguments());
                    fields.push(Field {
                        name: text_of(field.name())?,
                        arguments: self
                            .members(arguments.map(|argument| (argument.name(), argument.value())), 0)?,
                        selections: self.fields(field.selection_set(), depth + 1)?,
                    });
                }
                Selection::InlineFragment(fragment) => {
                    fields.extend(self.fields(fragment.selection_set(), depth + 1)?)
                }
                Selection::FragmentSpread(spread) => {
                    let name = text_of(spread.fragment_name().and_then(|name| name.name()))?;
                    let selections = self.fragments.get(&name).ok_or(MALFORMED)?.clone();
                    // Each expansion walks the fragment's commas and comments too.
                    self.limit
                        .spend(selections.as_ref().map_or(0, |set| set.syntax().text_range().len().into()))?;
                    fields.extend(self.fields(selections, depth + 1)?);
                }
            }
        }
        Ok(fields)
    }

    fn members(
        &mut self,
        members: impl Iterator<Item = (Option<cst::Name>, Option<cst::Value>)>,
        depth: usize,
    ) -> Known<Vec<(String, Value)>> {
        distinct(
            members
                .map(|(name, value)| Ok((text_of(name)?, self.literal(value, depth)?)))
                .collect::<Known<_>>()?,
        )
    }

    fn literal(&mut self, value: Option<cst::Value>, depth: usize) -> Known<Value> {
        self.limit.spend(value.as_ref().map_or(0, |value| value.syntax().text_range().len().into()))?;
        Ok(match value {
            _ if depth > MAX_DEPTH => return Err(MALFORMED),
            None | Some(cst::Value::NullValue(_)) => Value::Null,
            Some(cst::Value::Variable(variable)) => {
                let name = text_of(variable.name())?;
                match (self.defaults.get(&name).ok_or(MALFORMED)?.clone(), self.variables.get(&name)) {
                    (_, Some(given)) => self.variable(*given)?,
                    (default, None) => self.literal(default, depth + 1)?,
                }
            }
            // An ordinary string has JSON's escapes.
            Some(cst::Value::StringValue(text)) => {
                let token = text.syntax().first_token().ok_or(MALFORMED)?;
                serde_json::from_str(token.text()).map_or(Value::Other, Value::Text)
            }
            Some(cst::Value::EnumValue(value)) => Value::Text(text_of(value.name())?),
            Some(cst::Value::ListValue(list)) => Value::List(
                list.values().map(|item| self.literal(Some(item), depth + 1)).collect::<Known<_>>()?,
            ),
            Some(cst::Value::ObjectValue(object)) => Value::Object(
                self.members(object.object_fields().map(|field| (field.name(), field.value())), depth + 1)?,
            ),
            Some(_) => Value::Other,
        })
    }

    fn variable(&mut self, value: Json<'_>) -> Known<Value> {
        self.limit.spend(value.source().len())?;
        Ok(if let Some(Object(members)) = value.object() {
            Value::Object(
                members
                    .into_iter()
                    .map(|(name, value)| Ok((name, self.variable(value)?)))
                    .collect::<Known<_>>()?,
            )
        } else if let Some(items) = value.items() {
            Value::List(items.into_iter().map(|item| self.variable(item)).collect::<Known<_>>()?)
        } else if value.is_null() {
            Value::Null
        } else {
            value.string().map_or(Value::Other, Value::Text)
        })
    }
}

fn text_of(name: Option<cst::Name>) -> Known<String> {
    let name = name.and_then(|name| name.ident_token()).ok_or(MALFORMED)?;
    require(name.text().len() <= MAX_NAME_BYTES, "its GraphQL has a name of more than 128 bytes")?;
    Ok(name.text().into())
}

/// Servers differ in which of two definitions they use.
fn distinct<T>(named: Vec<(String, T)>) -> Known<Vec<(String, T)>> {
    let names = HashSet::<&String>::from_iter(named.iter().map(|(name, _)| name));
    require(
        names.len() == named.len(),
        "its GraphQL defines an operation, fragment, variable or argument twice",
    )?;
    Ok(named)
}
