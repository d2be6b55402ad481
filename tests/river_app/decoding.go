package main

import (
	"encoding/json"
	"errors"
	"time"

	"github.com/riverqueue/river"
)

type currency string

func (c *currency) UnmarshalText(text []byte) error {
	if len(text) != 3 {
		return errors.New("not a currency")
	}
	*c = currency(text)
	return nil
}

// PayOutArgs has a field for each way in which arguments can fail to decode.
type PayOutArgs struct {
	Amount   int       `json:"amount"`
	At       time.Time `json:"at"`
	Receipt  []byte    `json:"receipt"`
	Currency currency  `json:"currency"`
}

func (PayOutArgs) Kind() string { return "pay_out" }

type bankAnswer struct {
	Amount int `json:"amount"`
}

// payOut has done its work when it fails to decode the answer.
func payOut(*river.Job[PayOutArgs]) (any, error) {
	return nil, json.Unmarshal([]byte(`{"amount": "5.00"}`), &bankAnswer{})
}
