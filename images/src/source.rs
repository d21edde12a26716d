//! Where an image comes from, as users write it.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use oci_spec::distribution::Reference;
use porthole_config::Invalid;
use porthole_config::address::is_this_machine;

const MAX_BYTES: usize = 1024;

#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    Registry(Repository),
    /// On a host's disk.
    Local(Local),
}

/// An image in a registry.
#[derive(Debug, Clone, PartialEq)]
pub struct Repository {
    pub(crate) reference: Reference,
    /// Whether the source was written with `http://`.
    pub(crate) is_plain_http: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Local {
    pub format: Format,
    pub path: PathBuf,
    /// Chooses among several images.
    pub tag: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Format {
    OciLayout,
    OciArchive,
    DockerArchive,
}

const PREFIXES: [(Format, &str); 3] = [
    (Format::OciLayout, "oci:"),
    (Format::OciArchive, "oci-archive:"),
    (Format::DockerArchive, "docker-archive:"),
];

impl Repository {
    /// The registry's name, with its port if it has one.
    pub fn registry(&self) -> &str {
        self.reference.registry()
    }

    pub(crate) fn is_on_loopback(&self) -> bool {
        let registry = self.registry();
        is_this_machine(registry.split_once(':').map_or(registry, |(host, _)| host))
    }
}

impl FromStr for Source {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.len() > MAX_BYTES || text.contains(char::is_control) {
            return Err(Invalid(format!(
                "an image's source has at most {MAX_BYTES} bytes, and no control characters"
            )));
        }
        if let Some((format, rest)) =
            PREFIXES.iter().find_map(|(format, prefix)| Some((*format, text.strip_prefix(prefix)?)))
        {
            let (path, tag) =
                rest.split_once(':').map_or((rest, None), |(path, tag)| (path, Some(tag.into())));
            return Ok(Self::Local(Local { format, path: Path::new(path).into(), tag }));
        }
        let reference =
            ["docker://", "https://", "http://"].iter().find_map(|scheme| text.strip_prefix(scheme));
        let reference = reference.unwrap_or(text).parse().map_err(|error| {
            Invalid(format!(
                "{text:?} is not an image ({error}): write one such as python:3.12, ghcr.io/owner/name:tag, oci:FOLDER, \
                 oci-archive:FILE or docker-archive:FILE"
            ))
        })?;
        Ok(Self::Registry(Repository { reference, is_plain_http: text.starts_with("http://") }))
    }
}

/// The full form, which is the same for every spelling of one source.
impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Registry(Repository { reference, is_plain_http }) => {
                write!(formatter, "{}{reference}", if *is_plain_http { "http://" } else { "" })
            }
            Self::Local(Local { format, path, tag }) => {
                let prefix =
                    PREFIXES.iter().find(|(known, _)| known == format).map_or("", |(_, prefix)| prefix);
                write!(formatter, "{prefix}{}", path.display())?;
                tag.iter().try_for_each(|tag| write!(formatter, ":{tag}"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_has_one_full_form() {
        for (written, full) in [
            ("python:3.12", "docker.io/library/python:3.12"),
            ("docker://redis", "docker.io/library/redis:latest"),
            ("localhost:5000/a/b", "localhost:5000/a/b:latest"),
            ("http://10.0.0.1:5000/a:1", "http://10.0.0.1:5000/a:1"),
            ("oci:/srv/images:v1", "oci:/srv/images:v1"),
            ("docker-archive:/a.tar:repo/name:tag", "docker-archive:/a.tar:repo/name:tag"),
        ] {
            let source: Source = written.parse().unwrap();
            assert_eq!(source.to_string(), full);
            assert_eq!(full.parse(), Ok(source));
        }
        for bad in ["", "Python", "a b", "a:b:c", "a@sha256:00", "oci:/a\0"] {
            assert!(bad.parse::<Source>().is_err(), "{bad}");
        }
    }
}
