//! Resolves `USER[:GROUP]` against a guest's /etc/passwd and /etc/group, as container runtimes do.

use std::io::{self, ErrorKind};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub extra_gids: Vec<u32>,
    /// These three are `None` for a number that /etc/passwd does not list.
    pub name: Option<String>,
    pub home: Option<String>,
    pub shell: Option<String>,
}

impl Account {
    /// `user` and its group are each a name or a number. `passwd` and `groups` are the two files' contents.
    pub fn resolve(user: &str, passwd: &str, groups: &str) -> io::Result<Self> {
        let (user, group) = user.split_once(':').map_or((user, None), |(user, group)| (user, Some(group)));
        let unknown = |kind, name: &str| {
            io::Error::new(ErrorKind::InvalidInput, format!("the sandbox has no {kind} named {name:?}"))
        };
        let user = if user == "root" { "0" } else { user };
        let listed = records(passwd).find_map(|[name, _, uid, gid, _, home, shell]| {
            let [name, home, shell] =
                [name, home, shell].map(|field| (!field.is_empty()).then(|| field.into()));
            let account = Self { uid: id(uid)?, gid: id(gid)?, extra_gids: Vec::new(), name, home, shell };
            (uid == user || account.name.as_deref() == Some(user)).then_some(account)
        });
        let unlisted =
            |uid| Self { uid, gid: 0, extra_gids: Vec::new(), name: None, home: None, shell: None };
        let mut account = listed.or_else(|| id(user).map(unlisted)).ok_or_else(|| unknown("user", user))?;
        if let Some(group) = group {
            let listed = records(groups).find_map(|[name, _, gid, _]| id(gid).filter(|_| name == group));
            account.gid = listed.or_else(|| id(group)).ok_or_else(|| unknown("group", group))?;
        } else if let Some(name) = &account.name {
            let membership = |[_, _, gid, members]: [&str; 4]| {
                id(gid).filter(|_| members.split(',').any(|member| member == name))
            };
            account.extra_gids = records(groups).filter_map(membership).collect();
        }
        Ok(account)
    }
}

/// The name that /etc/passwd or /etc/group gives an id, or else the id's number.
pub fn name_of(wanted: u32, file: &str) -> String {
    let named = file.lines().find_map(|line| match Vec::from_iter(line.splitn(4, ':'))[..] {
        [name, _, number, _] if id(number) == Some(wanted) => Some(name.into()),
        _ => None,
    });
    named.unwrap_or_else(|| wanted.to_string())
}

fn records<const N: usize>(file: &str) -> impl Iterator<Item = [&str; N]> {
    file.lines().filter_map(|line| Vec::from_iter(line.split(':')).try_into().ok())
}

/// To the kernel, the highest number means "keep the current id".
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_and_groups_resolve_by_name_or_number() {
        let passwd = "# comment\nroot:x:0:0::/root:/bin/sh\napp:x:1000:100::/home/app:\n";
        let groups = "users:x:100:\naudio:x:29:other,app\nvideo:x:44:application\n";
        let ids = |user| {
            let account = Account::resolve(user, passwd, groups).map_err(|error| error.to_string())?;
            Ok::<_, String>((account.uid, account.gid, account.extra_gids))
        };
        assert_eq!(ids("app"), Ok((1000, 100, vec![29])));
        assert_eq!(ids("1000"), Ok((1000, 100, vec![29])));
        assert_eq!(ids("app:video"), Ok((1000, 44, vec![])));
        assert_eq!(ids("5:6"), Ok((5, 6, vec![])));
        assert_eq!(ids("5"), Ok((5, 0, vec![])));
        assert_eq!(ids("ap"), Err("the sandbox has no user named \"ap\"".into()));
        assert_eq!(ids("app:wheel"), Err("the sandbox has no group named \"wheel\"".into()));
        assert!(ids("4294967295").is_err());
        assert_eq!(Account::resolve("root", "", "").unwrap().uid, 0);
    }
}
