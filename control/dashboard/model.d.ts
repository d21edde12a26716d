// The parts of the API's responses that the dashboard reads. For the type checker only: it is not served.

export interface Key {
  name: string;
  role: "admin" | "policy" | "sandboxes" | "read-only";
  tenant: string | null;
}

export interface Tenant {
  name: string;
}

export interface SystemStatus {
  roles: { role: string; host?: string; ready: boolean }[];
}

type Timer = "pause_after" | "hibernate_after" | "archive_after" | "stop_after" | "delete_after" | "lifetime";

export interface Sandbox {
  id: string;
  name: string;
  state: string;
  cause: string;
  failure: string | null;
  wakes: number;
  awake_because: string[];
  sleeps_at: string | null;
  leases: { name: string; expires_at: string }[];
  sleep: Record<Timer, string> & { wake: boolean };
  driver: string;
  host: string | null;
  host_labels: Record<string, string>;
  command?: string[];
  policy: string | null;
  quarantined: boolean;
  bytes_in: number;
  bytes_out: number;
  labels: Record<string, string>;
  created_at: string;
}

export type StateCounts = Record<string, number>;

export interface Port {
  port: number;
  url: string;
  public: boolean;
  listening: boolean;
  domains: string[];
}

export interface Link {
  link: string;
  http_link: string | null;
  ssh: string | null;
  expires_at: string;
}

export interface LogEntry {
  id: number;
  time: string;
  sandbox: string;
  verdict: "allowed" | "audited" | "denied";
  protocol: string;
  host: string | null;
  port: number | null;
  method?: string;
  path?: string;
  status?: number;
  rule: string;
  reason?: string;
  secrets?: string[];
  plugin?: string;
  count: number;
}

export interface Suggestion {
  policy: string | null;
  rule: string | null;
  reason: string | null;
}

export interface Policy {
  name: string;
  mode: "enforce" | "audit";
  revision: number;
  file: string;
  created_at: string;
  text: string;
  warnings: string[];
  unconfirmed?: string[];
}

export interface Plugin {
  name: string;
  digest: string;
  size: number;
  added_at: string | null;
  current: boolean;
}

export interface Secret {
  name: string;
  updated_at: string;
  hosts: string[];
  source: { file: string | null } | null;
  failure: string | null;
}

export type Counter = "requests" | "failures" | "wakes" | "wake_seconds" | "preview_bytes" | "egress_bytes" | "denials";
export type Counts = Record<Counter, number>;

export interface Interval extends Counts {
  time: string;
  seconds: number;
}
