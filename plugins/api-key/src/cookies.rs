//! Seals the cookies that an API sets, and unseals each only under its own name.

use porthole_plugin::{Request, Response, Result, guest_may_send};

use crate::issued::{seal_once, unsealed};

/// `cookie`, and the headers in which clients repeat a cookie against cross-site request forgery.
pub const HEADERS: [&str; 4] = ["cookie", "x-csrf-token", "x-csrftoken", "x-xsrf-token"];
const CSRF: &str = "csrf";

/// Also has `on_response` called if the response sets a cookie.
pub fn unseal_in(request: &Request) -> Result<()> {
    if !guest_may_send("cookie") {
        request.watch_response_header("set-cookie");
    }
    let unseal_pair = |pair: &str| unsealed(pair, &purpose(pair.split('=').next()?));
    for (name, value) in request.headers_named(&HEADERS.map(String::from)) {
        let value = String::from_utf8_lossy(&value);
        let edited = match name.as_str() {
            "cookie" => Some(
                Vec::from_iter(value.split(';').map(|pair| unseal_pair(pair).unwrap_or(pair.into())))
                    .join(";"),
            ),
            _ => unsealed(&value, CSRF),
        };
        edited.filter(|edited| *edited != value).map_or(Ok(()), |edited| request.set(&name, edited))?;
    }
    Ok(())
}

pub fn seal_in(response: &Response) -> Result<()> {
    let cookies = response.headers().into_iter().filter(|(name, _)| name == "set-cookie");
    let cookies = Vec::from_iter(cookies.map(|(_, cookie)| seal_cookie(&String::from_utf8_lossy(&cookie))));
    match cookies.is_empty() || guest_may_send("cookie") {
        true => Ok(()),
        false => response.set_header("set-cookie", &cookies),
    }
}

fn seal_cookie(cookie: &str) -> Vec<u8> {
    let (pair, attributes) = cookie.split_at(cookie.find(';').unwrap_or(cookie.len()));
    let sealed = pair.split_once('=').and_then(|(name, value)| {
        Some(format!("{name}={}{attributes}", seal_once(value.trim(), &purpose(name))?))
    });
    sealed.unwrap_or(cookie.into()).into()
}

fn purpose(name: &str) -> String {
    let is_csrf = ["csrf", "xsrf"].iter().any(|part| name.to_ascii_lowercase().contains(part));
    if is_csrf { CSRF.into() } else { format!("cookie {}", name.trim()) }
}
