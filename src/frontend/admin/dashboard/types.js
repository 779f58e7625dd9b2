// Types of the admin API's responses, limited to the fields that the dashboard reads. Only `tsc` loads this file.

/**
 * @template T
 * @typedef {{ items: T[], next: string | null }} Page
 */

/**
 * @typedef {object} Status
 * @property {string} version
 * @property {"embedded" | "redis"} store
 * @property {boolean} store_up
 * @property {number} instances
 * @property {boolean} shadow
 * @property {string | null} reload_error
 * @property {number} keys
 * @property {number} cache_bytes
 * @property {Plan[]} plans
 * @property {Route[]} routes
 */

/** @typedef {{ name: string, limits: string[] }} Plan */

/**
 * @typedef {object} Route
 * @property {string} name
 * @property {string} path
 * @property {boolean} exact
 * @property {string[]} methods
 * @property {string} upstream
 * @property {string} auth
 * @property {string[] | null} plans
 * @property {number} cost
 * @property {string[]} limits
 * @property {string | null} cache
 * @property {string | null} queue
 * @property {string | null} airtable
 */

/** @typedef {Record<"time" | "allowed" | "limited" | "other" | "cache_hits" | "cache_misses", number>} TrafficSample */
/** @typedef {{ key: string, allowed: number, limited: number }} KeyTraffic */
/** @typedef {{ points: TrafficSample[], busiest: KeyTraffic[], most_limited: KeyTraffic[] }} Traffic */

/**
 * @typedef {object} Key
 * @property {string} id
 * @property {string} plan
 * @property {string} account
 * @property {"active" | "banned" | "expired" | "revoked"} status
 * @property {"store" | "config"} source
 * @property {string | null} created
 * @property {string | null} expires
 * @property {string | null} grace_until
 * @property {string | null} note
 * @property {string[]} limits
 * @property {LimitUsage[]} [usage]
 */

/**
 * @typedef {object} LimitUsage
 * @property {string} name
 * @property {string} description
 * @property {number} limit
 * @property {number} remaining
 * @property {string} reset
 * @property {boolean} [shadow]
 */

/** @typedef {{ id: string, secret: string, plan: string }} IssuedKey */
/** @typedef {Record<"key" | "account" | "period", string> & Record<"allowed" | "limited" | "cost", number>} Usage */

/**
 * @typedef {object} Breach
 * @property {string} time
 * @property {string | null} key
 * @property {string | null} address
 * @property {string} route
 * @property {string} limit
 * @property {number} count
 */

/**
 * @typedef {object} Ban
 * @property {"key" | "address"} kind
 * @property {string} target
 * @property {string} since
 * @property {string | null} until
 * @property {boolean} automatic
 * @property {string} reason
 */

/** @typedef {{ name: string, host: string, managed: boolean, budgets: Budget[] }} Upstream */

/**
 * @typedef {object} Budget
 * @property {string | null} base
 * @property {string | null} paused_until
 * @property {number} waiting
 * @property {{ description: string, quota: number, remaining: number }[]} limits
 */

/** @typedef {"queued" | "sending" | "done" | "failed" | "unknown"} JobState */
/** @typedef {{ name: string, has_route: boolean, oldest: string | null } & Record<JobState, number>} Queue */

/**
 * @typedef {object} Job
 * @property {string} id
 * @property {string} queue
 * @property {JobState} state
 * @property {string} created
 * @property {string | null} key
 * @property {string} method
 * @property {string} target
 * @property {number} attempts
 * @property {number | null} status
 * @property {string | null} error
 */

/** @typedef {Job & { body: string, response: { status: number, body: unknown } | null }} JobDetail */

export {};
