package dedupe

// GetStore returns the store of tx, or nil if there is no transaction.
func GetStore(tx *Tx) *Store { return tx.store }
