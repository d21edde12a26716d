//! Renders the HTML error pages that a browser shows in place of a preview.

use std::fs;

use anyhow::{Context, Result, ensure};
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderValue, Response};
use porthole_config::settings;

use crate::proxy::failure::{Code, Failure};
use crate::proxy::{self, Body};

const FIELDS: [&str; 4] = ["status", "code", "title", "detail"];
const HTML: &str = "text/html; charset=utf-8";
/// A refresh does not reload a page whose address has a fragment. The delay lets the browser paint the page first.
const RELOAD: &str = "<script>onload = () => setTimeout(() => location.reload(), 50)</script>\
    <noscript><meta http-equiv=refresh content=0></noscript>";

/// A template in which `{{field}}` stands for one of [`FIELDS`].
pub(super) struct ErrorPages(String);

impl ErrorPages {
    pub(super) fn load(settings: &settings::Edge) -> Result<Self> {
        let Some(path) = &settings.error_page else {
            return Ok(Self(include_str!("error_page.html").into()));
        };
        let template = fs::read_to_string(path)
            .with_context(|| format!("cannot read [edge] error_page {}", path.display()))?;
        for (line, text) in (1..).zip(template.lines()) {
            for (field, _) in text.split("{{").skip(1).filter_map(|rest| rest.split_once("}}")) {
                ensure!(
                    FIELDS.contains(&field.trim()),
                    "{}:{line}: unknown field `{field}` (known: {})",
                    path.display(),
                    FIELDS.join(", ")
                );
            }
        }
        Ok(Self(template))
    }

    pub(super) fn render(&self, failure: &Failure) -> Response<Body> {
        self.render_with(failure, if failure.code == Code::Waking { RELOAD } else { "" })
    }

    /// Adds `html` at the end of the template's `main` element, or else of the page.
    pub(super) fn render_with(&self, failure: &Failure, html: &str) -> Response<Body> {
        let mut page = self.substitute(failure);
        page.insert_str(page.rfind("</main>").unwrap_or(page.len()), html);
        let mut response = failure.with_body(HTML, page);
        response.extensions_mut().insert(failure.clone());
        response
    }

    /// Substitutes in one pass, so that a `{{field}}` inside a value is not expanded.
    fn substitute(&self, failure: &Failure) -> String {
        let (status, code, title) = failure.code.describe();
        let values = [status.as_str(), code, title, &failure.detail];
        let mut parts = self.0.split("{{");
        let mut page = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let field = part.split_once("}}").and_then(|(name, rest)| {
                Some((FIELDS.iter().position(|field| *field == name.trim())?, rest))
            });
            match field {
                Some((position, rest)) => page.extend([&escape(values[position]), rest]),
                None => page.extend(["{{", part]),
            }
        }
        page
    }
}

/// A page that reports no error.
pub(super) fn html(page: String) -> Response<Body> {
    let mut response = Response::new(proxy::full(page));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(HTML));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

pub(super) fn escape(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace('\'', "&#39;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_escaped_and_never_taken_for_fields() {
        let page = ErrorPages("<p title='{{ detail }}'>{{status}} {{".into())
            .substitute(&Code::PortClosed.because("'><b>{{code}}&"));
        assert_eq!(page, "<p title='&#39;&gt;&lt;b&gt;{{code}}&amp;'>502 {{");
    }
}
