//! The unit that rules match in a request.

use crate::request::{Details, Message};

/// One message of a request, or one top-level field of a GraphQL operation. A request
/// passes only if each of its calls does, in each interpretation of its method and path.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub(super) method: &'a str,
    pub(super) path: &'a [u8],
    pub(super) details: &'a Details,
    pub(super) message: &'a Message,
    pub(super) field: Option<&'a str>,
}

impl<'a> Call<'a> {
    pub(super) fn all(method: &'a str, path: &'a [u8], details: &'a Details) -> impl Iterator<Item = Self> {
        details.messages.iter().flat_map(move |message| {
            let fields = message.graphql.iter().flatten().flat_map(|operation| &operation.fields);
            let mut fields = fields.map(|field| Some(field.as_str())).peekable();
            let whole = fields.peek().is_none().then_some(None);
            fields.chain(whole).map(move |field| Self { method, path, details, message, field })
        })
    }
}
