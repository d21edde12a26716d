// The parts of the API's responses that the dashboard reads. For the type checker only: it is not served.

export interface Key {
  name: string;
  role: "admin" | "policy" | "sandboxes" | "read-only";
  tenant: string | null;
}

export interface Tenant {
  name: string;
  images: number;
  snapshots: number;
  allocation: { sandboxes: number; memory: number; disk: number } | null;
  quota: Record<"sandboxes" | "images" | "snapshots" | "calls_per_second", number | null> &
    Record<"memory" | "disk", string | null>;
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
  hook?: unknown;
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
  public_paths: string[];
  shared_with: string[];
}

export interface RecentRequest {
  time: string;
  port: number;
  method: string;
  path: string;
  status: number;
  duration_ms: number;
  woke: boolean;
  visitor: string | null;
  error: string | null;
  reason: string | null;
}

export interface Link {
  link: string;
  http_link: string | null;
  ssh: string | null;
  expires_at: string;
}

export interface Destination {
  protocol: string;
  host: string | null;
  port: number | null;
  method?: string | null;
  path?: string | null;
  status?: number;
  mcp_tools?: string[];
  graphql?: string[];
  count?: number;
}

export interface LogEntry extends Destination {
  id: number;
  time: string;
  sandbox: string;
  sandbox_id: string;
  verdict: "allowed" | "audited" | "asked" | "denied";
  rule: string;
  reason?: string;
  secrets?: string[];
  plugin?: string;
  approval?: string;
}

export interface Suggestion {
  policy: string | null;
  rule: string | null;
  reason: string | null;
  obstacle: string | null;
}

export interface Approval extends Destination {
  id: string;
  sandbox: string;
  sandbox_id: string;
  policy: string | null;
  created_at: string;
  expires_at: string;
  reason: string;
  by_ceiling: boolean;
  may_allow_host: boolean;
  secrets?: string[];
  waiting: number;
  request?: HeldContent;
}

export interface HeldContent {
  path: string;
  query: string | null;
  headers: [name: string, value: string][];
  body: string;
  body_bytes: number;
  is_body_whole: boolean;
}

export interface Grant {
  id: string;
  sandbox: string;
  expires_at: string;
  summary: string;
}

export interface Usage {
  id: string;
  name: string;
  bytes_in: number;
  bytes_out: number;
  deleted_at: string | null;
  labels: Record<string, string>;
  tokens: number;
  models: ModelUsage[];
}

export interface ModelUsage {
  model: string;
  calls: number;
  input: number;
  output: number;
  estimated: number;
}

export interface Revision {
  revision: number;
  file: string;
  created_at: string;
}

export interface Policy extends Revision {
  name: string;
  mode: "enforce" | "audit" | "ask";
  text: string;
  warnings: string[];
  unconfirmed?: string[];
}

export interface PolicyFile {
  text: string;
  file: string | null;
}

export interface DryRun {
  obstacle?: string;
  denied: Destination[];
  asked: Destination[];
  complete: boolean;
  unknown: number;
  warnings: string[];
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
