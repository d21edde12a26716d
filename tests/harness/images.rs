//! OCI images made by umoci, and Debian's docker-registry to serve them.

use std::process::Command;

use super::{Background, IMAGE, Run, SERVICES, World, shell};

pub(crate) const REGISTRY: &str = "registry.example.test:5000";
/// The user and password of a registry that needs them.
pub(crate) const REGISTRY_LOGIN: (&str, &str) = ("reader", "open sesame");

impl World {
    /// Starts Porthole with a kernel for OCI images, and `settings` appended.
    pub(crate) fn for_images(settings: &str) -> Self {
        let mut world = Self::new();
        world.configure(&format!("[host]\nkernel = '{}'\n{settings}", *IMAGE));
        world.up();
        world
    }

    /// Runs a shell script in the test's folder.
    #[track_caller]
    pub(crate) fn sh(&self, script: &str) -> String {
        shell(&format!("cd {:?}; umask 022\n{script}", self.path(""))).ok()
    }

    /// Makes the image `oci:layout:busybox`. Its users are root and `app`.
    pub(crate) fn make_busybox_image(&self) {
        self.sh(&format!(
            "mkdir -p tree/etc tree/home/app tree/run/app tree/var; ln -s /run tree/var/run
             debugfs -R 'rdump /bin tree' {}/root.img 2>/dev/null
             printf 'root:x:0:0::/root:/bin/sh\\napp:x:1000:100::/home/app:/bin/sh\\n' >tree/etc/passwd
             printf 'root:x:0:\\nusers:x:100:\\nextra:x:200:app\\n' >tree/etc/group
             chown 1000:100 tree/home/app tree/run/app
             umoci init --layout layout; umoci new --image layout:busybox; umoci insert --image layout:busybox tree /",
            *IMAGE
        ));
    }

    /// Makes `oci:layout:TAG` from `oci:layout:busybox`, with a layer of what `script` changes in its working folder.
    /// `config` is flags of `umoci config`.
    pub(crate) fn derive_image(&self, tag: &str, script: &str, config: &str) {
        self.sh(&format!(
            "umoci unpack --image layout:busybox bundle; (cd bundle/rootfs; {script})
             umoci repack --image layout:{tag} bundle; umoci config --image layout:{tag} {config}; rm -r bundle"
        ));
    }

    /// Starts [`REGISTRY`] on the mock internet, with TLS. With `needs_login`, it admits only [`REGISTRY_LOGIN`].
    pub(crate) fn start_registry(&self, needs_login: bool) -> Background {
        let (user, password) = REGISTRY_LOGIN;
        self.sh(&format!("htpasswd -cbB htpasswd {user} '{password}' 2>/dev/null"));
        let auth = if needs_login { "auth: {htpasswd: {realm: test, path: htpasswd}}" } else { "" };
        self.start_registry_with(auth)
    }

    /// `auth` is that part of the registry's settings.
    pub(crate) fn start_registry_with(&self, auth: &str) -> Background {
        let http = format!(
            "http: {{addr: '{SERVICES}:5000', tls: {{certificate: internet.pem, key: internet.pem}}}}"
        );
        let storage = format!("storage: {{filesystem: {{rootdirectory: {:?}}}}}", self.path("registry"));
        self.write("registry.yml", &format!("version: 0.1\nlog: {{level: error, accesslog: {{disabled: true}}}}\n{storage}\n{http}\n{auth}"));
        let mut registry = Command::new("docker-registry");
        self.internet.serve(
            registry.args(["serve", "registry.yml"]).current_dir(self.path("")).stderr(self.log_file()),
            5000,
        )
    }

    /// Copies `oci:layout:TAG`, with all of its platforms, to the registry as `name`.
    pub(crate) fn push(&self, tag: &str, name: &str, flags: &str) {
        let mut skopeo = Command::new("skopeo");
        skopeo
            .args(["--insecure-policy", "copy", "--quiet", "--all", "--dest-tls-verify=false"])
            .args(flags.split_whitespace());
        skopeo.args(["--dest-creds", &format!("{}:{}", REGISTRY_LOGIN.0, REGISTRY_LOGIN.1)]);
        skopeo.args([format!("oci:layout:{tag}"), format!("docker://{SERVICES}:5000/{name}")]);
        skopeo.current_dir(self.path("")).run().ok();
    }

    /// The number of unpacked images and of blobs in the host's cache.
    pub(crate) fn cached_images(&self) -> [usize; 2] {
        ["unpacked", "blobs"]
            .map(|kind| self.sh(&format!("ls -d state/host/images/[a-z]*/{kind}/* || true")).lines().count())
    }
}
